import pytest

from qcompiler.report.names import short_names

TORCH = "torchvision.models.resnet.ResNet/torch.nn.modules.container.Sequential_layer1/"
CONV = "torch.nn.modules.conv.Conv2d_conv"


@pytest.mark.parametrize(
    ("names", "short"),
    [
        (["Net/a/Relu;Net/a/Conv", "Net/b/Relu;Net/b/Conv", "out"], ["a", "b", "out"]),
        (["a/up/Relu", "a/down/Relu", "b/up/Add", "0/Add"], ["a/up", "a/down", "b", "0/Add"]),
        (
            [f"{TORCH}{CONV}1;", f"{TORCH}{CONV}1;2", f"{TORCH}{CONV}2"],
            ["conv1", "conv1;2", "conv2"],
        ),
        (["a/x;a/p;1", "a/x;a/q;1", "a/x;a/p;2"], ["x;1;a/p", "x;1;a/q", "x;2"]),
        (["my_net_conv1", "my_net_conv2", "my_net_conv2"], ["conv1", "conv2", "conv2"]),
        (["only/one_layer"], ["only/one_layer"]),
        (["", ";", "/"], ["", "", ""]),
        ([], []),
    ],
)
def test_a_name_is_cut_to_what_differs(names, short):
    assert short_names(names) == short
