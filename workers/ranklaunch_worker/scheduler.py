"""MindSpore's scheduler, at which the ranks meet. It needs no card, whatever they train on."""

from ranklaunch_worker.train.devices import DEVICES


def main() -> None:
    from mindspore.communication import init

    DEVICES["cpu"].choose()
    init()


if __name__ == "__main__":
    main()
