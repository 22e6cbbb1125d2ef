"""The other half of check_resnet50.py, in a Python that has torch: a model's own logits and its file."""

import sys
from importlib.metadata import version

import numpy as np
import torch
from huggingface_hub import hf_hub_download


def main(model: str, given: str, answer: str) -> None:
    images = torch.from_numpy(np.load(given))
    with torch.no_grad():
        if model.startswith("timm/"):
            import timm

            library, logits = "timm", timm.create_model(f"hf-hub:{model}", pretrained=True).eval()(images)
        else:
            from transformers import ResNetForImageClassification

            net = ResNetForImageClassification.from_pretrained(model).eval()
            library, logits = "transformers", net(images).logits
    np.savez(
        answer,
        logits=logits.numpy(),
        weights=hf_hub_download(model, "model.safetensors"),
        versions=f"{library} {version(library)} on torch {torch.__version__}",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
