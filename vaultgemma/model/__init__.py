"""The one decoder, for every model family. Read `decoder` first.

`settings` is the `model` section of a config, and `families` holds all in which the families differ. The decoder is
made of `layers`, which call the kernels in `attention`, and ends in `loss`. `lora` tells trained weights from frozen
ones, and `pretrained` is the record of a finished model.
"""
