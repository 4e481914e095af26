"""PyTorch's and JAX's arrays on the CPU, where those libraries are installed."""

import os

import pytest

import halden as hal

pytestmark = pytest.mark.usefixtures("cpu")


@hal.kernel
def add(y, x, a):
    i = hal.global_id(0)
    y[i] = x[i] + a


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


def test_torch_round_trip_shares_memory(torch):
    tensor = torch.arange(12.0).reshape(3, 4)[:, 1]
    array = hal.from_dlpack(tensor)
    add(array, array, 1, over=3)
    back = torch.from_dlpack(array)
    assert back.tolist() == tensor.tolist() == [2, 6, 10]
    assert back.data_ptr() == array.address == tensor.data_ptr()


@pytest.mark.parametrize("uri", ["cpu", "mock"])
def test_torch_tensors_are_arguments(torch, uri):
    tensor = torch.arange(4.0)
    with hal.use(uri):
        add(tensor, tensor, 1, over=4)
        assert tensor.tolist() == hal.array(tensor).numpy().tolist() == [1, 2, 3, 4]


def test_bfloat16_is_shared_with_torch(torch):
    tensor = torch.tensor([1.5, 0, -3], dtype=torch.bfloat16)
    array = hal.from_dlpack(tensor)
    array[1] = 2
    back = torch.from_dlpack(array)
    assert (back.dtype, back.data_ptr()) == (tensor.dtype, tensor.data_ptr())
    assert back.tolist() == hal.array(tensor, device="mock").numpy().tolist() == [1.5, 2, -3]


def test_torch_tensors_that_are_more_than_their_memory_are_refused(torch):
    out = hal.empty(2, "float32")
    with pytest.raises(BufferError, match="detach"):
        add(out, torch.ones(2, requires_grad=True), 1, over=2)
    with pytest.raises(BufferError, match="resolve_neg"):
        add(out, torch.tensor([1j, 2j]).conj().imag, 1, over=2)


def test_negative_strides_are_kept_from_torch_which_would_abort(torch):
    backwards = hal.array([1, 2, 3])[::-1]
    with pytest.raises(BufferError, match="negative strides"):
        torch.from_dlpack(backwards)
    assert torch.from_dlpack(hal.array(backwards)).tolist() == [3, 2, 1]


def test_jax_arrays_are_shared_but_never_written(jax):
    source, out = jax.numpy.arange(4.0), hal.empty(4, "float32")
    array = hal.from_dlpack(source)
    back = jax.numpy.from_dlpack(array)
    assert array.address == source.unsafe_buffer_pointer() == back.unsafe_buffer_pointer()
    for given in (source, array):
        add(out, given, 1, over=4)
        assert jax.numpy.from_dlpack(out).tolist() == [1, 2, 3, 4]
        with pytest.raises(ValueError, match="read-only"):
            add(given, out, 1, over=4)
