//! Finds and reads the data.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coracle::{
    DType, Device, Tensor,
    data::{Dataset, TensorDataset},
};
use coracle_native::{Wait, download_file, load_idx};

pub const ORIGIN: &str =
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion";
const KINDS: [&str; 2] = ["images-idx3", "labels-idx1"];

/// Pixels and labels.
pub type Images = TensorDataset<2>;

/// Returns the folder in the user's cache.
pub fn download(mirror: &str) -> Result<PathBuf> {
    let cache = std::env::var_os("XDG_CACHE_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder =
        cache.context("there is no home folder; pass --data")?.join("coracle/fashion-mnist");
    for name in ["train", "t10k"]
        .iter()
        .flat_map(|part| KINDS.map(|kind| format!("{part}-{kind}-ubyte.gz")))
    {
        let path = folder.join(&name);
        if load_idx(&path, &Device::cpu()).is_err() {
            eprintln!("downloading {name}");
            download_file(&format!("{}/{name}", mirror.trim_end_matches('/')), path)
                .context("the data is missing; check the network, or pass --data or --mirror")?;
        }
    }
    Ok(folder)
}

/// `part` is `train` or `t10k`.
pub fn load(folder: &Path, part: &str, device: &Device) -> Result<Images> {
    let [images, labels] = KINDS.map(|kind| {
        let plain = folder.join(format!("{part}-{kind}-ubyte"));
        load_idx(if plain.is_file() { plain } else { plain.with_extension("gz") }, device)
    });
    let (images, labels) = (images?, labels?);
    let shapes = (images.shape(), labels.shape());
    ensure!(
        matches!(shapes, (&[count @ (1..), 28, 28], &[labelled]) if count == labelled),
        "the {part} files in {} have shapes {shapes:?}, and must be [N, 28, 28] and [N]",
        folder.display()
    );
    Ok(TensorDataset::new([&images, &labels.to_dtype(DType::I32)?]).wait()?)
}

/// The first images side by side.
pub fn contact_sheet(images: &Images) -> Result<Tensor> {
    let [pixels, _] = images.batch(&(0..images.len().min(10)).collect::<Vec<_>>())?;
    Ok(pixels.transpose(0, 1)?.flatten(1, 2)?)
}
