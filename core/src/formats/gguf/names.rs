//! What the names of GGUF files say.

use super::Gguf;
use crate::{ErrorKind, Result, formats::stays_inside};

/// The name without its ending, and the number of parts if it is that of one.
fn stem(file: &str) -> Option<(&str, Option<u32>)> {
    let (stem, extension) = file.rsplit_once('.')?;
    let number = |text: &str| text.parse::<u32>().ok().filter(|&it| text.len() == 5 && it > 0);
    let split = match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", part, stem] => {
            number(part).and(number(count)).map(|count| (stem, Some(count)))
        }
        _ => None,
    };
    extension.eq_ignore_ascii_case("gguf").then(|| split.unwrap_or((stem, None)))
}

impl Gguf {
    /// The names of all the parts of a split file, or only this name.
    pub fn part_names(file: &str) -> Vec<String> {
        let Some((stem, Some(count))) = stem(file) else { return vec![file.into()] };
        (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
    }

    /// Among the files of the folder or repository `owner`, the GGUF file that a tag such as `Q4_K_M`
    /// names, or with no tag the only one. Of a split file it gives the first part.
    pub fn choose(owner: &str, files: &[String], tag: Option<&str>) -> Result<String> {
        // An mmproj file is a model's eyes, and no model.
        let is_model =
            |it: &&String| stem(it).is_some() && stays_inside(it) && !it.contains("mmproj");
        let mut distinct = std::collections::BTreeSet::new();
        distinct.extend(files.iter().filter(is_model).map(|it| Self::part_names(it).remove(0)));
        let models = Vec::from_iter(distinct);
        // A tag at the end of a name beats one within, and then the shorter name wins.
        let rank = |file: &String| {
            let Some(tag) = tag.map(str::to_lowercase) else {
                return (models.len() == 1).then_some((0, 0));
            };
            let name = stem(file)?.0.to_lowercase();
            let before = name.strip_suffix(stem(&tag).map_or(&*tag, |it| it.0));
            let is_last =
                before.is_some_and(|it| it.is_empty() || it.ends_with(['-', '.', '_', '/']));
            let is_within = name.split(['-', '.', '/']).any(|word| word == tag);
            (is_last || is_within).then_some((u8::from(!is_last), name.len()))
        };
        let best = models.iter().filter_map(|file| Some((rank(file)?, file))).min();
        best.map(|(_, file)| file.clone()).ok_or_else(|| {
            let list = models.join(", ");
            ErrorKind::Model(match tag {
                _ if models.is_empty() => format!("{owner} has no GGUF file"),
                Some(tag) => format!("{owner} has no GGUF file for {tag}; it has {list}"),
                None => format!("{owner} has several GGUF files; name one of them: {list}"),
            })
            .into()
        })
    }
}
