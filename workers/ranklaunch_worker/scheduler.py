"""MindSpore's scheduler, at which the ranks meet. It needs no card, whatever they train on."""


def main() -> None:
    import mindspore
    from mindspore.communication import init

    mindspore.set_device("CPU")
    init()


if __name__ == "__main__":
    main()
