//! From a file to pixels, as a viewer shows them.

use std::{fs, io::Cursor, path::Path};

use anyhow::{Context, Result, ensure};
use coracle::{Device, Interpolation, Resize, Tensor};
use zune_jpeg::{JpegDecoder, zune_core::options::DecoderOptions};

const MAX_BYTES: usize = 1 << 30;

/// The bytes, and their [height, width, channels].
type Pixels = (Vec<u8>, [usize; 3]);

fn decode_png(file: &[u8]) -> Result<Pixels> {
    let mut decoder = png::Decoder::new(Cursor::new(file));
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    let mut reader = decoder.read_info()?;
    let size = reader.output_buffer_size().filter(|&it| it <= MAX_BYTES);
    let mut bytes = vec![0; size.context("the picture is too large")?];
    let frame = reader.next_frame(&mut bytes)?;
    bytes.truncate(frame.buffer_size());
    Ok((bytes, [frame.height as usize, frame.width as usize, frame.color_type.samples()]))
}

fn decode_jpeg(file: &[u8]) -> Result<Pixels> {
    ensure!(file.starts_with(&[0xff, 0xd8]), "it is neither a JPEG nor a PNG");
    // The decoder would fill in what is missing. A scan and the end each have a marker.
    let last = |marker: u8| file.windows(2).rposition(|it| it == [0xff, marker]);
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(file), options);
    decoder.decode_headers()?;
    ensure!(
        decoder.output_buffer_size().is_some_and(|it| it <= MAX_BYTES),
        "the picture is too large"
    );
    if last(0xd9) < last(0xda) {
        eprintln!("warning: the file seems to be truncated");
    }
    let bytes = decoder.decode()?;
    let (width, height) = decoder.dimensions().context("it has no picture")?;
    let channels = bytes.len() / (width * height).max(1);
    Ok((bytes, [height, width, channels]))
}

/// EXIF's number, from 1 to 8.
fn orientation(file: &[u8]) -> Option<u32> {
    let fields = exif::Reader::new().read_from_container(&mut Cursor::new(file)).ok()?;
    fields.get_field(exif::Tag::Orientation, exif::In::PRIMARY)?.value.get_uint(0)
}

/// [3, height, width] from 0 to 1: upright, in colour, and on white where it is transparent.
pub fn open(path: &Path, device: &Device) -> Result<Tensor> {
    let file = fs::read(path)?;
    let (bytes, shape) =
        if file.starts_with(b"\x89PNG") { decode_png(&file) } else { decode_jpeg(&file) }?;
    let [height, width, channels] = shape;
    let mut image = Tensor::from_vec(bytes, shape, device)?.permute([2, 0, 1])?.div(255)?;
    if channels % 2 == 0 {
        image = image.narrow(0, 0, channels - 1)?.sub(1)?.mul(image.select(0, -1)?)?.add(1)?;
    }
    let image = image.expand([3, height, width])?;
    Ok(match orientation(&file) {
        Some(2) => image.flip(2),
        Some(3) => image.flip([1, 2]),
        Some(4) => image.flip(1),
        Some(5) => image.transpose(1, 2),
        Some(6) => image.transpose(1, 2)?.flip(2),
        Some(7) => image.transpose(1, 2)?.flip([1, 2]),
        Some(8) => image.transpose(1, 2)?.flip(1),
        _ => Ok(image),
    }?)
}

/// The square in the middle that covers a share of the shorter side, as [1, 3, size, size].
pub fn middle(image: &Tensor, share: f64, size: usize) -> Result<Tensor> {
    let (height, width) = (image.size(1)?, image.size(2)?);
    let side = (height.min(width) as f64 * share.min(1.0)).ceil() as usize;
    let square = image.narrow(1, (height - side) as isize / 2, side)?.narrow(
        2,
        (width - side) as isize / 2,
        side,
    )?;
    // Only a mean over each area keeps fine patterns from turning into coarse ones.
    let mode = if side > size {
        Interpolation::Area
    } else {
        Interpolation::Cubic { align_corners: false }
    };
    Ok(square.unsqueeze(0)?.interpolate(&Resize::to(size), mode)?)
}
