//! Which GPUs a process may use. Schedulers say so in the variables of CUDA, ROCm and Level Zero,
//! which Vulkan ignores.

use crate::{ErrorKind, Result};

/// A PCI vendor, and its variables. Each picks among those that the one before leaves.
const VENDORS: [(u32, &[&str]); 3] = [
    (0x10de, &["CUDA_VISIBLE_DEVICES"]),
    (0x1002, &["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]),
    (0x8086, &["ZE_AFFINITY_MASK"]),
];
/// Slurm's own numbers, for a site that has it set no vendor's variable.
const SLURM_LISTS: [&str; 2] = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"];

/// A hardware GPU.
pub(crate) struct Card {
    pub vendor: u32,
    /// Its PCI address, or nothing.
    pub bus: String,
    /// In hexadecimal digits, or nothing.
    pub uuid: String,
}

/// A process's environment.
pub(crate) struct Job(Vec<(String, String)>);

fn entries(list: &str) -> impl Iterator<Item = &str> {
    // As in CUDA, one that makes no sense ends the list.
    let is_valid =
        |it: &&str| it.parse::<usize>().is_ok() || it.starts_with("GPU-") || it.starts_with("MIG-");
    // Level Zero names a card's tile after a dot.
    list.split(',').filter_map(|it| it.trim().split('.').next()).take_while(is_valid)
}

impl Job {
    pub fn from_env() -> Self {
        let is_text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Self(std::env::vars_os().filter_map(is_text).collect())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|it| it.0 == name).map(|it| it.1.as_str())
    }

    fn is_slurm(&self) -> bool {
        self.get("SLURM_JOB_ID").or(self.get("SLURM_JOBID")).is_some()
    }

    /// The variables that are set and list GPUs, with their values.
    fn lists(&self) -> impl Iterator<Item = (&str, &str)> {
        let names = VENDORS.iter().flat_map(|it| it.1).chain(&SLURM_LISTS);
        names.filter_map(|&name| Some((name, self.get(name)?)))
    }

    /// For an error message: what may hide GPUs.
    pub fn remark(&self) -> String {
        match self.lists().next() {
            Some((name, list)) => format!(" ({name} is {list:?})"),
            None if self.is_slurm() => " (this Slurm job was given none)".into(),
            None => String::new(),
        }
    }

    /// Training on the CPU would waste the job's time and its GPUs.
    pub fn check_has_no_gpus(&self) -> Result<()> {
        let count =
            self.get("SLURM_GPUS_ON_NODE").filter(|&it| it.parse().is_ok_and(|it: u32| it > 0));
        let listed = self.lists().find(|(_, list)| entries(list).count() > 0);
        let given = listed.or(count.map(|count| ("SLURM_GPUS_ON_NODE", count)));
        let Some((name, value)) = given.filter(|_| self.is_slurm()) else { return Ok(()) };
        let remedy = match cfg!(feature = "gpu") {
            true => "install the vendor's Vulkan driver on this node",
            false => "this build is for the CPU alone; use another",
        };
        Err(ErrorKind::NoAdapter(format!(
            "this Slurm job was given GPUs ({name} is {value}), but none can be used; {remedy}, or \
             choose the cpu device"
        ))
        .into())
    }

    /// The places of the cards that may be used, in the order in which they are to be numbered.
    pub fn visible(&self, cards: &[Card]) -> Vec<usize> {
        let mut vendors: Vec<u32> = Vec::new();
        for card in cards {
            vendors.extend((!vendors.contains(&card.vendor)).then_some(card.vendor));
        }
        vendors.into_iter().flat_map(|vendor| self.visible_of(vendor, cards)).collect()
    }

    fn visible_of(&self, vendor: u32, cards: &[Card]) -> Vec<usize> {
        let mut places: Vec<_> =
            (0..cards.len()).filter(|&it| cards[it].vendor == vendor).collect();
        // Slurm, nvidia-smi and ROCm count along the bus.
        let address = |bus: &str| u64::from_str_radix(&bus.replace([':', '.'], ""), 16);
        places.sort_by_key(|&it| address(&cards[it].bus).unwrap_or(0));
        let own = VENDORS.iter().filter(|it| it.0 == vendor).flat_map(|it| it.1);
        let mut lists: Vec<_> = own.filter_map(|name| self.get(name)).collect();
        if lists.is_empty() && self.is_slurm() {
            // Beside another vendor's variable, Slurm's numbers are those of that vendor's cards.
            let first = self.lists().next().filter(|(name, _)| SLURM_LISTS.contains(name));
            lists.push(first.map_or("", |(_, list)| list));
        }
        lists.into_iter().fold(places, |places, list| self.pick(list, places, cards))
    }

    fn pick(&self, list: &str, places: Vec<usize>, cards: &[Card]) -> Vec<usize> {
        let find = |entry: &str| match entry.parse::<usize>() {
            Ok(index) => places.get(index).copied(),
            Err(_) => {
                let start = entry[4..].replace('-', "").to_ascii_lowercase();
                let is_it = |it: &usize| !start.is_empty() && cards[*it].uuid.starts_with(&start);
                places.iter().copied().find(is_it)
            }
        };
        let (count, mut picked) = (entries(list).count(), Vec::new());
        for place in entries(list).map_while(find) {
            picked.extend((!picked.contains(&place)).then_some(place));
        }
        // The job's cgroup hides the node's other cards, which the numbers still count.
        let is_confined = self.is_slurm() && places.len() == count;
        if is_confined && entries(list).any(|it| find(it).is_none()) { places } else { picked }
    }
}

#[cfg(test)]
mod tests {
    use super::{Card, Job};

    fn job(variables: &str) -> Job {
        let pairs = variables.split_whitespace().filter_map(|it| it.split_once('='));
        Job(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    fn cards(vendor: u32, buses: &[u8]) -> Vec<Card> {
        let card = |bus| Card {
            vendor,
            bus: format!("0000:{bus:02x}:00.0"),
            uuid: format!("{bus:02x}ab"),
        };
        buses.iter().map(card).collect()
    }

    #[test]
    fn a_job_sees_only_its_own_gpus() {
        let [nvidia, amd] = [0x10de, 0x1002].map(|vendor| cards(vendor, &[0xc1, 0x07, 0x4e]));
        let one = cards(0x10de, &[0xc1]);
        let laptop: Vec<_> = [0x8086, 0x10de].into_iter().flat_map(|it| cards(it, &[1])).collect();
        let cases: [(&[Card], &str, &[usize]); 20] = [
            (&nvidia, "", &[1, 2, 0]),
            (&nvidia, "CUDA_VISIBLE_DEVICES=2,0", &[0, 1]),
            (&nvidia, "CUDA_VISIBLE_DEVICES=1,-1,0", &[2]),
            (&nvidia, "CUDA_VISIBLE_DEVICES=", &[]),
            (&nvidia, "CUDA_VISIBLE_DEVICES=GPU-4E-a,GPU-07", &[2, 1]),
            (&nvidia, "ROCR_VISIBLE_DEVICES=0", &[1, 2, 0]),
            (&nvidia, "SLURM_JOB_ID=1", &[]),
            (&nvidia, "SLURM_JOB_ID=1 CUDA_VISIBLE_DEVICES=NoDevFiles", &[]),
            (&nvidia, "SLURM_JOB_ID=1 CUDA_VISIBLE_DEVICES=1 SLURM_JOB_GPUS=0,1", &[2]),
            (&nvidia, "SLURM_JOB_ID=1 SLURM_STEP_GPUS=2 SLURM_JOB_GPUS=1,2", &[0]),
            (&nvidia, "SLURM_JOB_ID=1 CUDA_VISIBLE_DEVICES=7", &[]),
            (&amd, "SLURM_JOB_ID=1 ROCR_VISIBLE_DEVICES=1,2 CUDA_VISIBLE_DEVICES=1,2", &[2, 0]),
            (&amd, "ROCR_VISIBLE_DEVICES=1,2 HIP_VISIBLE_DEVICES=1", &[0]),
            (&one, "SLURM_JOB_ID=1 CUDA_VISIBLE_DEVICES=0", &[0]),
            (&one, "SLURM_JOB_ID=1 CUDA_VISIBLE_DEVICES=3", &[0]),
            (&one, "SLURM_JOB_ID=1 CUDA_VISIBLE_DEVICES=MIG-1234", &[0]),
            (&one, "CUDA_VISIBLE_DEVICES=3", &[]),
            (&laptop, "SLURM_JOB_ID=1 CUDA_VISIBLE_DEVICES=3 SLURM_JOB_GPUS=3", &[1]),
            (&laptop, "SLURM_JOB_ID=1 ZE_AFFINITY_MASK=0.0,0.1", &[0]),
            (&laptop, "CUDA_VISIBLE_DEVICES=-1", &[0]),
        ];
        for (cards, variables, wanted) in cases {
            assert_eq!(job(variables).visible(cards), wanted, "{variables}");
        }
    }
}
