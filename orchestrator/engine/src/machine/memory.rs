//! The amount of host memory that jobs may use.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

/// The bytes of physical memory, or the limit of this process's cgroup if that is lower. `None` if
/// neither can be read.
pub fn memory() -> Option<u64> {
    static MEMORY: LazyLock<Option<u64>> = LazyLock::new(|| read_limit(Path::new("/")));
    *MEMORY
}

/// Reads `/proc` and `/sys` under `root`.
fn read_limit(root: &Path) -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let mut limits = Vec::from_iter(physical_memory(&read("proc/meminfo".as_ref())));
    for line in read("proc/self/cgroup".as_ref()).lines() {
        let (mount, file, cgroup) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", cgroup] => ("sys/fs/cgroup", "memory.max", cgroup),
            [_, controllers, cgroup] if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes", cgroup)
            }
            _ => continue,
        };
        // The limit of any ancestor applies too. A cgroup without a limit has the value "max".
        for ancestor in Path::new(cgroup.trim_start_matches('/')).ancestors() {
            let limit = read(&Path::new(mount).join(ancestor).join(file));
            limits.extend(limit.trim().parse::<u64>().ok());
        }
    }
    limits.into_iter().min()
}

fn physical_memory(meminfo: &str) -> Option<u64> {
    let mut lines = meminfo.lines();
    let total = lines.find_map(|line| line.strip_prefix("MemTotal:"))?;
    let kib: u64 = total.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_of_the_physical_memory_and_the_cgroup_limits_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        assert_eq!(read_limit(root.path()), None);
        write("proc/meminfo", "MemTotal:       8 kB\nMemFree: 1 kB\n");
        write("proc/self/cgroup", "0::/user/job\n");
        write("sys/fs/cgroup/user/job/memory.max", "max\n");
        assert_eq!(read_limit(root.path()), Some(8192));
        write("sys/fs/cgroup/user/memory.max", "4096\n");
        assert_eq!(read_limit(root.path()), Some(4096));

        // A cgroup v1 container sees its own cgroup as the root of the mount.
        write("proc/self/cgroup", "5:cpu:/docker/a\n4:memory:/docker/a\n");
        write("sys/fs/cgroup/memory/memory.limit_in_bytes", "2048\n");
        assert_eq!(read_limit(root.path()), Some(2048));
    }
}
