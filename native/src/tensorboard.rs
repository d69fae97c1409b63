//! TensorBoard's event files: checksummed records, each an `Event` in protocol buffers.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use coracle::{DType, Error, Result, Tensor};

use crate::Wait;

const BUCKETS: usize = 64;

/// The few kinds of field that events need. Each method takes the field's number.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn integer(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn double(self, field: u64, value: f64) -> Self {
        self.varint(field << 3 | 1).raw(&value.to_le_bytes())
    }

    fn bytes(self, field: u64, bytes: &[u8]) -> Self {
        self.varint(field << 3 | 2).varint(bytes.len() as u64).raw(bytes)
    }

    fn float(self, field: u64, value: f32) -> Self {
        self.varint(field << 3 | 5).raw(&value.to_le_bytes())
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Writes a log that `tensorboard --logdir` shows. Each entry goes to the file at once.
#[derive(Debug)]
pub struct SummaryWriter {
    file: File,
    path: PathBuf,
}

impl SummaryWriter {
    /// Starts a new file in a folder, which it makes if need be. TensorBoard shows a folder's files
    /// as one run.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self> {
        let (started, folder) = (now(), folder.as_ref());
        let name = format!(
            "events.out.tfevents.{}.{:09}.{}",
            started.as_secs(),
            started.subsec_nanos(),
            std::process::id()
        );
        let path = folder.join(name);
        let file = fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
        let mut writer =
            Self { file: file.map_err(|error| Error::file(path.display(), error))?, path };
        writer.event(0, 3, b"brain.Event:2")?;
        // TensorBoard passes over the first purge of a run, so this one hides nothing.
        writer.purge_from(i64::MAX.cast_unsigned())?;
        Ok(writer)
    }

    /// Hides what earlier files of the run logged from this step on, as after resuming from a
    /// checkpoint that is older than their end.
    pub fn purge_from(&mut self, step: u64) -> Result<()> {
        const START: u64 = 1;
        self.event(step, 7, &Message::default().integer(1, START).0)
    }

    /// One point of a curve.
    pub fn add_scalar(&mut self, tag: &str, value: f32, step: u64) -> Result<()> {
        self.summary(tag, step, Message::default().float(2, value))
    }

    /// The distribution of a tensor's finite elements.
    pub fn add_histogram(&mut self, tag: &str, tensor: &Tensor, step: u64) -> Result<()> {
        let values = tensor.to_dtype(DType::F32)?.to_vec::<f32>().wait()?;
        let values = || values.iter().filter(|it| it.is_finite()).map(|&it| f64::from(it));
        let [low, high] = [f64::min, f64::max].map(|pick| values().reduce(pick).unwrap_or(0.0));
        let mut counts = vec![0.0; if high > low { BUCKETS } else { 1 }];
        let (width, last) = ((high - low) / counts.len() as f64, counts.len() - 1);
        values().for_each(|value| counts[(((value - low) / width) as usize).min(last)] += 1.0);

        let (sum, squares) = (values().sum(), values().map(|it| it * it).sum());
        let totals = (1..).zip([low, high, counts.iter().sum(), sum, squares]);
        let limits = (0..=last).map(|bucket| (6, high - (last - bucket) as f64 * width));
        let fields = totals.chain(limits).chain(counts.iter().map(|&count| (7, count)));
        let histogram =
            fields.fold(Message::default(), |message, (field, value)| message.double(field, value));
        self.summary(tag, step, Message::default().bytes(5, &histogram.0))
    }

    /// A picture [H, W] or [C, H, W], with 1, 3 or 4 channels. Floats go from 0 to 1, and other
    /// dtypes from 0 to 255.
    pub fn add_image(&mut self, tag: &str, image: &Tensor, step: u64) -> Result<()> {
        let refuse = |problem: String| {
            Error::file(self.path.display(), format!("the image {tag} {problem}"))
        };
        let image = if image.ndim() == 2 { image.unsqueeze(0)? } else { image.clone() };
        let (color, height, width) = match *image.shape() {
            [1, height @ (1..), width @ (1..)] => (png::ColorType::Grayscale, height, width),
            [3, height @ (1..), width @ (1..)] => (png::ColorType::Rgb, height, width),
            [4, height @ (1..), width @ (1..)] => (png::ColorType::Rgba, height, width),
            _ => {
                return Err(refuse(format!(
                    "has shape {:?}, and must be [H, W] or [1, 3 or 4, H, W]",
                    image.shape()
                )));
            }
        };
        let scale = if image.dtype().is_float() || image.dtype() == DType::Bool { 255 } else { 1 };
        let levels = image.detach().to_dtype(DType::F32)?.mul(scale)?.round()?.clamp(0, 255)?;
        let pixels = levels.to_dtype(DType::U8)?.permute([1, 2, 0])?.to_vec::<u8>().wait()?;

        let mut encoded = Vec::new();
        let mut encoder = png::Encoder::new(&mut encoded, width as u32, height as u32);
        encoder.set_color(color);
        let written = encoder
            .write_header()
            .and_then(|mut writer| writer.write_image_data(&pixels).and(writer.finish()));
        written.map_err(|error| refuse(format!("cannot be encoded: {error}")))?;
        let sizes = (1..).zip([height, width, color.samples()]);
        let picture = sizes
            .fold(Message::default(), |message, (field, size)| message.integer(field, size as u64));
        self.summary(tag, step, Message::default().bytes(4, &picture.bytes(4, &encoded).0))
    }

    fn summary(&mut self, tag: &str, step: u64, value: Message) -> Result<()> {
        self.event(step, 5, &Message::default().bytes(1, &value.bytes(1, tag.as_bytes()).0).0)
    }

    fn event(&mut self, step: u64, field: u64, contents: &[u8]) -> Result<()> {
        let event = Message::default()
            .double(1, now().as_secs_f64())
            .integer(2, step)
            .bytes(field, contents)
            .0;
        let checksum = |bytes: &[u8]| {
            crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
        };
        let length = (event.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        self.file
            .write_all(&record)
            .map_err(|error: io::Error| Error::file(self.path.display(), error))
    }
}
