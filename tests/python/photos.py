"""Writes a cat in the forms that photos come in. Those named `same...` must look just alike."""

import sys
from pathlib import Path

from PIL import Image, ImageOps

cat = Image.open(next(Path(sys.argv[1]).rglob("chelsea.png"))).convert("RGB")
folder = Path(sys.argv[2])
folder.mkdir(parents=True, exist_ok=True)
turn = Image.Transpose
undoing = [turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE]
undoing += [turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]

cat.paste("white", (0, 0, 120, 60))
cat.save(folder / "same.png")
for orientation, undo in enumerate(undoing, 2):
    exif, path = Image.Exif(), folder / f"same-{orientation}.png"
    exif[0x0112] = orientation
    cat.transpose(undo).save(path, exif=exif)
    assert ImageOps.exif_transpose(Image.open(path)).tobytes() == cat.tobytes()
cat.transpose(undo).save(folder / "turned.jpg", exif=exif, quality=95, progressive=True)

clear = cat.convert("RGBA")
clear.paste((255, 0, 0, 0), (0, 0, 120, 60))
clear.save(folder / "same-with-alpha.png")
cat.convert("L").save(folder / "grey.jpg", quality=95)
cat.convert("CMYK").save(folder / "print.jpg", quality=95)
clear.convert("LA").save(folder / "grey-with-alpha.png")
cat.quantize().save(folder / "palette.png")
