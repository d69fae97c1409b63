//! How much memory the host has for this process.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use coracle::{ByteSize, DeviceChoice, DeviceOptions};

use crate::{CacheFolder, SpillFile};

/// Options with the [`default_host_budget`], a [`SpillFile`] for what goes beyond it, and the user's
/// [`CacheFolder`]. `CORACLE_AUTOTUNE=0` pins the default kernels, and
/// `CORACLE_LOG_PLACEMENT=1` sends the [placement log](coracle::log_placement) to stderr.
pub fn native_options(choice: DeviceChoice) -> DeviceOptions {
    if std::env::var("CORACLE_LOG_PLACEMENT").is_ok_and(|it| !matches!(it.trim(), "" | "0")) {
        coracle::log_placement(Some(|line| drop(writeln!(io::stderr(), "{line}"))));
    }
    let options = DeviceOptions::new(choice)
        .host_memory(default_host_budget())
        .spill(Arc::new(SpillFile::new()))
        .autotune(std::env::var("CORACLE_AUTOTUNE").ok().is_none_or(|it| it.trim() != "0"));
    CacheFolder::from_env().into_iter().fold(options, |it, cache| it.kernel_cache(Arc::new(cache)))
}

/// Five eighths of the machine's memory, or on Linux of the limit of the process's cgroup, as
/// containers and Slurm set it. It is `None` only if the system does not tell.
pub fn default_host_budget() -> Option<ByteSize> {
    let bytes = memory_limit(Path::new("/"));
    #[cfg(not(target_os = "linux"))]
    let bytes = bytes.or_else(installed_memory);
    bytes.map(|bytes| ByteSize::mib((bytes / 8 * 5) >> 20))
}

#[cfg(not(target_os = "linux"))]
fn installed_memory() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    Some(system.total_memory()).filter(|&bytes| bytes > 0)
}

/// From the files that Linux has.
fn memory_limit(root: &Path) -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let total = read("proc/meminfo".as_ref()).lines().find_map(|line| {
        line.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse::<u64>().ok()
    });
    let mut limits: Vec<u64> = total.map(|kib| kib * 1024).into_iter().collect();
    for line in read("proc/self/cgroup".as_ref()).lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let (mount, files): (_, &[_]) = match controllers {
            "" => ("sys/fs/cgroup", &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|it| it == "memory") => {
                ("sys/fs/cgroup/memory", &["memory.limit_in_bytes"])
            }
            _ => continue,
        };
        // The limit of any group above binds too.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let texts = files.iter().map(|file| read(&Path::new(mount).join(group).join(file)));
            limits.extend(texts.filter_map(|text| text.trim().parse::<u64>().ok()));
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use std::fs;

    fn limit_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        super::memory_limit(root.path())
    }

    #[test]
    fn every_system_has_a_default() {
        assert!(super::default_host_budget().is_some_and(|budget| budget.0 > 0));
    }

    #[test]
    fn the_tightest_limit_counts() {
        let machine = ("proc/meminfo", "MemFree: 1 kB\nMemTotal:    8000 kB\n");
        let (job, step) = ("sys/fs/cgroup/job/memory.max", "sys/fs/cgroup/job/step/memory.max");
        let version_2 = ("proc/self/cgroup", "0::/job/step\n");
        let version_1 = ("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n");
        let old_limit = "sys/fs/cgroup/memory/job/memory.limit_in_bytes";
        assert_eq!(limit_with(&[]), None);
        assert_eq!(limit_with(&[machine, version_2, (step, "max\n")]), Some(8_192_000));
        assert_eq!(limit_with(&[machine, version_2, (job, "5000\n"), (step, "max\n")]), Some(5000));
        assert_eq!(
            limit_with(&[machine, version_2, ("sys/fs/cgroup/memory.high", "70")]),
            Some(70)
        );
        assert_eq!(limit_with(&[machine, version_1, (old_limit, "6000\n")]), Some(6000));
        assert_eq!(
            limit_with(&[machine, version_1, (old_limit, "9223372036854771712")]),
            Some(8_192_000)
        );
    }
}
