//! How much more memory the system will let this process have.

use std::fs::read_to_string;
use std::path::Path;

use sysinfo::{MemoryRefreshKind, Process, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// The room that a process has left, by each of the system's counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostRoom {
    /// RAM that it can take without swapping, within its control groups' limits. The file cache counts as free.
    pub(crate) available: u64,
    /// Private memory that it can still be promised, under `ulimit -d` or the system's commit limit.
    pub(crate) committable: Option<u64>,
    /// Addresses that it can still map, under `ulimit -v`.
    pub(crate) address_space: Option<u64>,
    /// RAM that it holds already.
    pub(crate) in_use: u64,
    /// The part of that which is known to be in the file cache, and so among the available too.
    pub(crate) in_files: u64,
}

impl HostRoom {
    /// This process's room now.
    pub(crate) fn now() -> Self {
        let mut system =
            System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
        let in_use = own_process(&mut system, ProcessRefreshKind::nothing().with_memory()).map_or(0, Process::memory);
        // Zero means that the system does not tell.
        let available = if system.total_memory() == 0 { u64::MAX } else { system.available_memory() };
        // Windows promises no more than its RAM and its paging files hold. What sysinfo calls used swap there is what
        // has been promised beyond the RAM.
        let unpromised_ram = if system.used_swap() > 0 { 0 } else { available };
        let committable = cfg!(windows).then(|| unpromised_ram.saturating_add(system.free_swap()));
        Self { available, committable, address_space: None, in_use, in_files: 0 }.within_linux_limits(Path::new("/"))
    }

    /// Applies the limits that the files of Linux under `root` tell of. Where there are none, nothing changes.
    fn within_linux_limits(self, root: &Path) -> Self {
        let read = |path: &str| read_to_string(root.join(path)).unwrap_or_default();
        let (status, limits, meminfo) = (read("proc/self/status"), read("proc/self/limits"), read("proc/meminfo"));
        let kib = |text: &str, key: &str| number_after(text, key).map(|kib| kib << 10);
        let left = |limit: Option<u64>, used: Option<u64>| Some(limit?.saturating_sub(used?));
        let is_strict = read("proc/sys/vm/overcommit_memory").trim() == "2";
        let committable = [
            self.committable,
            left(number_after(&limits, "Max data size"), kib(&status, "VmData:")),
            left(kib(&meminfo, "CommitLimit:"), kib(&meminfo, "Committed_AS:")).filter(|_| is_strict),
        ];
        Self {
            available: control_group_rooms(root, &read("proc/self/cgroup")).fold(self.available, u64::min),
            committable: committable.into_iter().flatten().min(),
            address_space: left(number_after(&limits, "Max address space"), kib(&status, "VmSize:")),
            in_files: kib(&status, "RssFile:").unwrap_or(self.in_files),
            ..self
        }
    }
}

/// This process, with `what` up to date.
pub(crate) fn own_process(system: &mut System, what: ProcessRefreshKind) -> Option<&Process> {
    let own = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, what.without_tasks());
    system.process(own)
}

/// The first number on the line that starts with `key`. `max` and `unlimited` are none.
fn number_after(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// The room under each limit of the process's control groups and of their ancestors. A container may see only its own
/// group, at the top of the hierarchy, which is among the ancestors too.
fn control_group_rooms<'a>(root: &'a Path, membership: &'a str) -> impl Iterator<Item = u64> + 'a {
    let hierarchies = membership.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some(("sys/fs/cgroup", group, &["memory.max", "memory.high"][..], "memory.current", "")),
        [_, controllers, group] if controllers.split(',').any(|it| it == "memory") => {
            Some(("sys/fs/cgroup/memory", group, &["memory.limit_in_bytes"][..], "memory.usage_in_bytes", "total_"))
        }
        _ => None,
    });
    hierarchies.flat_map(move |(mount, group, limits, usage, prefix)| {
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(move |group| {
            let read = |file: &str| read_to_string(root.join(mount).join(group).join(file)).unwrap_or_default();
            let limit = limits.iter().filter_map(|file| number_after(&read(file), "")).min()?;
            let statistics = read("memory.stat");
            let cache =
                ["active_file ", "inactive_file "].map(|key| number_after(&statistics, &format!("{prefix}{key}")));
            let held = number_after(&read(usage), "")?.saturating_sub(cache.into_iter().flatten().sum());
            Some(limit.saturating_sub(held))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FREE: HostRoom =
        HostRoom { available: 1 << 34, committable: None, address_space: None, in_use: 0, in_files: 0 };

    fn room(files: &[(&str, &str)]) -> HostRoom {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        FREE.within_linux_limits(root.path())
    }

    #[test]
    fn the_tightest_ancestor_counts_and_its_file_cache_is_free() {
        let room = room(&[
            ("proc/self/cgroup", "0::/user/app\n"),
            ("sys/fs/cgroup/user/app/memory.max", "max\n"),
            ("sys/fs/cgroup/user/app/memory.high", "9000\n"),
            ("sys/fs/cgroup/user/app/memory.current", "100\n"),
            ("sys/fs/cgroup/user/memory.max", "5000\n"),
            ("sys/fs/cgroup/user/memory.current", "4000\n"),
            ("sys/fs/cgroup/user/memory.stat", "anon 1000\nfile 3000\ninactive_file 2000\nactive_file 700\n"),
        ]);
        assert_eq!(room, HostRoom { available: 3700, ..FREE });
    }

    #[test]
    fn a_container_of_the_first_version_has_its_group_at_the_top() {
        let room = room(&[
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\ntotal_active_file 0\n"),
        ]);
        assert_eq!(room.available, 5500);
    }

    #[test]
    fn committed_memory_and_addresses_are_counted_apart() {
        let limits =
            "Max data size             1048576   unlimited  bytes\nMax address space  4194304  unlimited  bytes\n";
        let files = |overcommit| {
            room(&[
                ("proc/self/limits", limits),
                ("proc/self/status", "VmSize:\t    1024 kB\nRssFile:\t  8 kB\nVmData:\t     24 kB\n"),
                ("proc/meminfo", "CommitLimit:    900 kB\nCommitted_AS:   400 kB\n"),
                ("proc/sys/vm/overcommit_memory", overcommit),
            ])
        };
        let lenient =
            HostRoom { committable: Some(1000 << 10), address_space: Some(3 << 20), in_files: 8 << 10, ..FREE };
        assert_eq!((files("0\n"), files("2\n")), (lenient, HostRoom { committable: Some(500 << 10), ..lenient }));
        assert_eq!(room(&[("proc/self/limits", "Max data size  unlimited  unlimited  bytes\n")]), FREE);
    }
}
