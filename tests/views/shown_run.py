"""A written run with attempts and images, and readers for the report and the event files."""

import json
from html.parser import HTMLParser

from written_run import WrittenRun


class ShownRun(WrittenRun):
    def attempt(self, number, ranks=2, from_step=None):
        self.writer.add_event("attempt", attempt=number, ranks=ranks, from_step=from_step)

    def report(self, attempt, rank, values, name="loss", when=100.0):
        self.writer.add_metrics(attempt, {rank: [(when, step, {name: v}) for step, v in values.items()]})

    def image(self, step, name, picture, rank=0):
        path = self.run.image_file(1, rank, step, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, compress_level=1)
        self.announce_image(step, name, str(path.relative_to(self.path)), rank)
        return path

    def announce_image(self, step, name, file, rank=0):
        self.writer.add_event("image", attempt=1, rank=rank, step=step, name=name, file=file)


class Page(HTMLParser):
    """`text` is what a reader sees without the script, and `data` what the script gets."""

    def __init__(self, html):
        super().__init__()
        self.tags, self._texts = [], []
        self.feed(html)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.cdata_elem is None:
            self._texts.append(text)
        elif self.tags[-1][1].get("id") == "data":
            self.data = json.loads(text)

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]

    @property
    def log(self):
        return [text for *_, text in self.data["runs"][0]["lines"]]


def board(folder, drops_undone_steps=True):
    """Through the reader of TensorBoard's own server."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    reader = EventAccumulator(str(folder), {"tensors": 0}, purge_orphaned_data=drops_undone_steps).Reload()
    return {
        tag: [
            (event.step, (event.tensor_proto.float_val or event.tensor_proto.string_val)[-1])
            for event in reader.Tensors(tag)
        ]
        for tag in reader.Tags()["tensors"]
    }
