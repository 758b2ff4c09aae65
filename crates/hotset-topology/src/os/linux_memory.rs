//! What `/proc` and the memory cgroups say of this process's memory.

use std::{fs, io::Read, path::Path};

/// The memory that this process holds, mapped files included. This allocates nothing.
pub fn resident_bytes() -> Option<u64> {
    let mut text = [0; 128];
    let len = fs::File::open("/proc/self/statm").ok()?.read(&mut text).ok()?;
    let pages: u64 = str::from_utf8(&text[..len]).ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

/// What this process could add to that, less a reserve for others and for the kernel.
pub fn spare_memory() -> Option<u64> {
    let system = field(&fs::read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? * 1024;
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroups = cgroup_room(&membership, Path::new("/sys/fs/cgroup"));
    Some((system / 10 * 9).min(cgroups.map_or(u64::MAX, |room| room / 50 * 49)))
}

/// The least room under any limit of the process's cgroup or of those above it.
fn cgroup_room(membership: &str, root: &Path) -> Option<u64> {
    let room = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, version) = match controllers {
            "" => (root.to_owned(), &V2),
            _ if controllers.split(',').any(|name| name == "memory") => (root.join("memory"), &V1),
            _ => return None,
        };
        // In a container the mount is the cgroup itself, and the folders below it do not exist.
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| version.room(&mount.join(group))).min()
    };
    membership.lines().filter_map(room).min()
}

/// The names that one version of cgroups uses.
struct Version {
    limits: &'static [&'static str],
    usage: &'static str,
    cache: [&'static str; 2],
    mapped: &'static str,
}

const V1: Version = Version {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
    mapped: "total_mapped_file",
};
const V2: Version = Version {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
    mapped: "file_mapped",
};

impl Version {
    fn room(&self, group: &Path) -> Option<u64> {
        let number = |name: &str| fs::read_to_string(group.join(name)).ok()?.trim().parse().ok();
        // Version 1 writes no limit as a huge one.
        let limits = self.limits.iter().filter_map(|name| number(name));
        let limit: u64 = limits.filter(|limit| *limit < 1 << 60).min()?;
        let stats = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        let stat = |name| field(&stats, name).unwrap_or(0);
        // The page cache gives way, but programs need the part of it that they have mapped.
        let freeable =
            (stat(self.cache[0]) + stat(self.cache[1])).saturating_sub(stat(self.mapped));
        Some(limit.saturating_sub(number(self.usage)?.saturating_sub(freeable)))
    }
}

/// The number after `name`, in lines that each start with a name.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(name)).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_above_the_process_counts_in_either_version() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("a/memory.max", "1000\n"),
            ("a/memory.current", "700\n"),
            ("a/memory.stat", "anon 200\nfile_mapped 100\ninactive_file 300\nactive_file 200\n"),
            ("a/b/memory.max", "max\n"),
            ("a/b/memory.high", "5000\n"),
            ("a/b/memory.current", "100\n"),
            ("memory/memory.limit_in_bytes", "900\n"),
            ("memory/memory.usage_in_bytes", "500\n"),
        ] {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), text).unwrap();
        }
        assert_eq!(cgroup_room("0::/a/b\n", root.path()), Some(700));
        assert_eq!(cgroup_room("4:memory:/docker/1f\n1:cpu:/a\n0::/\n", root.path()), Some(400));
        assert_eq!(cgroup_room("0::/elsewhere\n", root.path()), None);
    }
}
