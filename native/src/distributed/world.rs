//! The ranks of a job, and what they tell each other besides tensors.

use std::fmt;

use coracle::{ByteSize, Device, DeviceChoice, DeviceKind, DeviceOptions, Error, Result};

use super::{launcher::Launch, link::Link};
use crate::{Wait, default_host_budget, native_options};

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
}

/// The processes of a job, as one of them sees it. [`run`](super::run) makes it.
///
/// A method that involves other ranks blocks, and all ranks must call such methods in the same order.
pub struct World {
    /// A lone process has none.
    pub(super) link: Option<Link>,
    place: Place,
}

impl World {
    /// This process alone, whoever started it.
    pub fn alone() -> Self {
        Self { link: None, place: Place { rank: 0, size: 1, local_rank: 0, local_size: 1 } }
    }

    /// Joins the other processes that mpirun or srun started. It is for a program that cannot stand
    /// within [`run`](super::run). If this process exits before it has [left](Self::leave), the job is aborted.
    pub fn join() -> Result<Self> {
        let opened = Launch::from_env().map_or(Ok(None), |launch| Link::open(&launch))?;
        Ok(opened.map_or_else(Self::alone, |(link, place)| Self { link: Some(link), place }))
    }

    /// Waits for the other ranks, and ends MPI. No method that involves them may be called afterwards.
    pub fn leave(&self) {
        // No rank may exit, and so end the job, while another still writes its results.
        self.barrier();
        self.link.iter().for_each(Link::close);
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.place.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.place.size
    }

    /// Its number among the ranks on this machine.
    pub fn local_rank(&self) -> usize {
        self.place.local_rank
    }

    /// The number of ranks on this machine.
    pub fn local_size(&self) -> usize {
        self.place.local_size
    }

    /// The [`native_options`] for this rank, with its share of the host's memory.
    ///
    /// `auto` and `gpu` take the GPU at the local rank, counted around those of the best kind. So a
    /// task that sees only one takes that.
    pub fn options(&self, choice: DeviceChoice) -> DeviceOptions {
        let worst = match choice {
            _ if self.local_size() == 1 => None,
            DeviceChoice::Auto => Some(DeviceKind::OtherGpu),
            DeviceChoice::BestGpu => Some(DeviceKind::SoftwareGpu),
            _ => None,
        };
        let own = worst.and_then(|worst| {
            let mut all = Device::list().wait();
            let best = Some(all[0].kind).filter(|&it| it <= worst)?;
            all.retain(|it| it.kind == best);
            Some(all[self.local_rank() % all.len()].id)
        });
        let share = default_host_budget().map(|it| ByteSize(it.0 / self.local_size() as u64));
        native_options(own.unwrap_or(choice)).host_memory(share)
    }

    /// Waits until every rank has called it.
    pub fn barrier(&self) {
        self.link.iter().for_each(Link::barrier);
    }

    /// Has rank 0 do `work` before the others do, so that they find what it downloaded or cached.
    pub fn rank_zero_first<T, E>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        if self.rank() > 0 {
            self.barrier();
            return work();
        }
        work().inspect(|_| self.barrier())
    }

    /// Whether any rank says yes.
    pub fn any(&self, yes: bool) -> bool {
        self.sum(&[f64::from(u8::from(yes))])[0] > 0.0
    }

    /// The mean over all examples, from each rank's mean over its `count`. With none, its value is
    /// ignored.
    pub fn mean(&self, value: f64, count: usize) -> f64 {
        if self.size() == 1 {
            return value;
        }
        let sums = self.sum(&[if count == 0 { 0.0 } else { value * count as f64 }, count as f64]);
        sums[0] / sums[1]
    }

    /// Fails on all ranks unless all give the same text. The error names `what`, and shows the first
    /// line that differs.
    pub fn agree(&self, what: &str, text: &str) -> Result<()> {
        let Some(link) = &self.link else { return Ok(()) };
        let hashes = link.all_gather(&crc32c::crc32c(text.as_bytes()).to_le_bytes());
        let Some(other) = hashes.chunks(4).position(|it| it != &hashes[..4]) else { return Ok(()) };
        let texts = [0, other].map(|root| self.broadcast_text(text, root));
        let [first, second] = texts.each_ref().map(|it| it.lines().chain(["nothing more"]));
        let (first, second) = first.zip(second).find(|(a, b)| a != b).unwrap_or_default();
        let message = format!(
            "the ranks differ in {what}: rank 0 has {first}, and rank {other} has {second}"
        );
        Err(Error::invalid("distributed", message))
    }

    pub(super) fn sum(&self, numbers: &[f64]) -> Vec<f64> {
        self.link.as_ref().map_or_else(|| numbers.into(), |link| link.sum(numbers))
    }

    pub(super) fn broadcast_text(&self, text: &str, root: usize) -> String {
        let Some(link) = &self.link else { return text.into() };
        let mut len = (text.len() as u64).to_le_bytes();
        link.broadcast(&mut len, root);
        let mut bytes = text.as_bytes().to_vec();
        bytes.resize(u64::from_le_bytes(len) as usize, 0);
        link.broadcast(&mut bytes, root);
        String::from_utf8_lossy(&bytes).into()
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank(), self.size())
    }
}
