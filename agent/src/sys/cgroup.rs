//! Finds a socket's cgroup in the cgroup v2 tree.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use rustix::fs::statfs;
use walkdir::{WalkDir, os::unix::DirEntryExt};

/// The id of the root of the whole hierarchy, as opposed to the root of a cgroup namespace.
const ROOT_ID: u64 = 1;

/// Returns the directory of the cgroup with `id`, under `root` or else under any cgroup v2 mount.
pub fn find_cgroup(id: u64, root: Option<&Path>) -> Result<PathBuf> {
    let roots = root.map_or_else(list_mounts, |root| Ok(vec![root.to_owned()]))?;
    ensure!(!roots.is_empty(), "no cgroup v2 tree is mounted");
    for root in &roots {
        let filesystem = statfs(root).with_context(|| format!("cannot read {root:?}"))?;
        ensure!(filesystem.f_type == libc::CGROUP2_SUPER_MAGIC, "{root:?} is not a cgroup v2 tree");
    }
    // A cgroup's id is the inode number of its directory. Cgroups may be removed during the walk.
    let find_directory = |id: u64| {
        let walk_tree =
            |root| WalkDir::new(root).into_iter().filter_entry(|entry| entry.file_type().is_dir());
        roots.iter().flat_map(walk_tree).flatten().find(|entry| entry.ino() == id)
    };
    // A socket stays in its cgroup after that is removed, and the root's programs still apply to it.
    let entry = find_directory(id).or_else(|| find_directory(ROOT_ID));
    Ok(entry
        .with_context(|| format!("the listener's cgroup (id {id}) is not under {:?}", roots[0]))?
        .into_path())
}

/// Iterates over the processes of every cgroup in the first cgroup v2 mount.
pub fn iter_process_ids() -> impl Iterator<Item = u32> {
    let entries = list_mounts().into_iter().flatten().take(1).flat_map(WalkDir::new).flatten();
    entries.filter(|entry| entry.file_name() == "cgroup.procs").flat_map(|entry| {
        let text = fs::read_to_string(entry.path()).unwrap_or_default();
        // A process in another PID namespace is listed as 0.
        text.lines().flat_map(str::parse).filter(|&pid| pid != 0).collect::<Vec<_>>()
    })
}

fn list_mounts() -> Result<Vec<PathBuf>> {
    let mounts = Process::myself()
        .and_then(|process| process.mountinfo())
        .context("cannot list the mounts")?;
    let trees = mounts
        .into_iter()
        .filter(|mount| mount.fs_type == "cgroup2")
        .map(|mount| mount.mount_point);
    // A mount can be hidden by a later one, as `ip netns exec` hides everything under /sys.
    Ok(trees
        .filter(|path| statfs(path).is_ok_and(|found| found.f_type == libc::CGROUP2_SUPER_MAGIC))
        .collect())
}
