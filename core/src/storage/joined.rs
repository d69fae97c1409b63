//! Several ranges of sources, end to end.

use std::{borrow::Cow, ops::Range, sync::Arc};

use super::{ByteSource, Home, check_sources};
use crate::{BoxFuture, Result};

/// Each piece with the place where it ends in the whole.
struct Joined(Vec<(Home, u64)>);

impl Home {
    /// One with so many bytes from each of these. Pieces that follow each other in one source stay as they are.
    pub fn joining(pieces: Vec<(Self, u64)>) -> Self {
        let (mut joined, mut end) = (Vec::<(Self, u64)>::new(), 0);
        let mut next_offset = 0;
        for (home, bytes) in pieces {
            let follows = std::mem::replace(&mut next_offset, home.offset + bytes) == home.offset;
            end += bytes;
            match joined.last_mut() {
                Some(last) if follows && Arc::ptr_eq(&last.0.source, &home.source) => last.1 = end,
                _ => joined.push((home, end)),
            }
        }
        match &joined[..] {
            [(only, _)] => only.clone(),
            _ => Self { source: Arc::new(Joined(joined)), offset: 0 },
        }
    }
}

impl Joined {
    /// The pieces that a range touches, each with its part of that.
    fn within(&self, range: Range<u64>) -> impl Iterator<Item = (&Home, Range<u64>)> {
        (self.0.partition_point(|it| it.1 <= range.start)..self.0.len()).map_while(move |at| {
            let (start, (home, end)) =
                (at.checked_sub(1).map_or(0, |it| self.0[it].1), &self.0[at]);
            (start < range.end)
                .then(|| (home, range.start.max(start) - start..range.end.min(*end) - start))
        })
    }
}

impl ByteSource for Joined {
    fn name(&self) -> &str {
        self.0[0].0.source.name()
    }

    fn size(&self) -> u64 {
        self.0[self.0.len() - 1].1
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        Box::pin(async move {
            let mut all = Cow::Borrowed(&[][..]);
            for (home, part) in self.within(range).collect::<Vec<_>>() {
                let bytes = home.read(part).await?;
                if all.is_empty() { all = bytes } else { all.to_mut().extend_from_slice(&bytes) }
            }
            Ok(all)
        })
    }

    fn will_read(&self, range: Range<u64>) {
        self.within(range).for_each(|(home, part)| home.will_read(part));
    }

    fn check_unchanged(&self) -> Result<()> {
        check_sources(self.0.iter().map(|it| &*it.0.source))
    }
}
