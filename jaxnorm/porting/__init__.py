"""Other frameworks' layer arguments and checkpoints, in jaxnorm's terms.

Each source has a module, which does not import that framework. A function named after one of
our layers takes the source's arguments and returns our options. `variables` reads one layer of
a checkpoint.

The options suit both the function and the module, unless an argument asks for what only a
module has: no scale or bias, an initial value, a parameter dtype or frozen statistics. They hold
`axis` only if the source has an argument for the layout. Otherwise, add `axis=1` for
channels-first input.

Example:
    ```python
    from jaxnorm import porting
    from jaxnorm.linen import BatchNorm

    layer = BatchNorm(**porting.torch.batch_norm(momentum=0.25))
    assert layer.momentum == 0.75 and layer.unbiased
    ```
"""

from jaxnorm.porting import caffe2, chainer, keras, onnx, torch

__all__ = ["caffe2", "chainer", "keras", "onnx", "torch"]
