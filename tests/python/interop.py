"""The other side of tests/suite/interop.rs: python interop.py COMMAND FOLDER."""

import io
import json
import sys
from pathlib import Path

import numpy as np

GRID = np.arange(24).reshape(2, 3, 4)


def write_arrays(folder):
    arrays = {f"grid_{code}": GRID.astype(f"<{code}") for code in ["f2", "f4", "f8", "u1", "u8"]}
    arrays |= {f"grid_big_{code}": GRID.astype(f">{code}") for code in ["f4", "f8", "i2", "i8"]}
    arrays |= {"grid_fortran": np.asfortranarray(GRID), "grid_view": GRID.T.copy().T}
    arrays |= {"number": np.float64(2.5), "empty": np.zeros((0, 3)), "truths": GRID > 3}
    arrays |= {"complex": GRID * 1j, "text": np.array(["a"]), "pickled": np.array([{}])}
    arrays |= {"dates": GRID.astype("M8[D]"), "structured": np.zeros(2, [("shape", "f4")])}
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    np.savez(folder / "plain.npz", **arrays)
    np.savez_compressed(folder / "compressed.npz", **arrays)


def check_arrays(folder):
    for name, dtype in [("f32", "f4"), ("bf16", "f4"), ("f16", "f2"), ("i32", "i4"), ("u8", "u1")]:
        array = np.load(folder / f"{name}.npy")
        assert array.dtype == dtype and np.array_equal(array, GRID), name
    assert np.load(folder / "number.npy").shape == ()


def check_weights(folder):
    import torch
    import training
    from safetensors.torch import load_file, save_file

    model = training.cnn().eval()
    whole = load_file(folder / "training.safetensors")
    assert not model.load_state_dict(whole, strict=False).missing_keys
    model.load_state_dict(load_file(folder / "weights.safetensors"))
    ours = torch.from_numpy(np.load(folder / "logits.npy"))
    torch.testing.assert_close(model(training.batch("cnn", 0)[0]), ours, atol=1e-4, rtol=1e-4)
    save_file(model.state_dict(), folder / "from_pytorch.safetensors")


def read_logs(folder):
    from PIL import Image
    from tensorboard.backend.event_processing import plugin_event_accumulator
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logs = EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()
    histogram = logs.Histograms("weights")[0].histogram_value
    image = Image.open(io.BytesIO(logs.Images("picture")[0].encoded_image_string))
    served = plugin_event_accumulator.EventAccumulator(str(folder)).Reload().Tensors("loss/träin")
    assert [it.step for it in served] == [it.step for it in logs.Scalars("loss/träin")]
    found = {
        "scalars": [[it.step, it.value] for it in logs.Scalars("loss/träin")],
        "histogram": [histogram.min, histogram.max, histogram.sum, sum(histogram.bucket)],
        "buckets": [len(histogram.bucket), len(histogram.bucket_limit)],
        "pixels": np.asarray(image).tolist(),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
