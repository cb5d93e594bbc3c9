//! Follows a program's path into the emulated trees, through their links, and perhaps out again.

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::tree::{self, Node};
use super::{Directory, Entry, cwd, pci};
use crate::linux::descriptors;
use crate::{Errno, Kernel, Result, require};

/// Where a path ends that has touched an emulated tree.
pub enum Target {
    /// In such a tree.
    Emulated(Entry),
    /// On the machine, at this absolute path.
    Host(CString),
}

fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

/// Whether a path names the root of an emulated tree anywhere. It neither allocates nor locks.
fn may_enter_a_tree(path: &[u8]) -> bool {
    let starts = ["infiniband", "rdma_cm", pci::BUS, pci::ROOT_BRIDGE];
    names(path).any(|name| starts.iter().any(|start| name.starts_with(start.as_bytes())))
}

/// Whether a path, or a pattern for `glob`, could lead to an emulated file.
pub fn may_be_emulated(path: &[u8]) -> bool {
    may_enter_a_tree(path) || !path.starts_with(b"/") && cwd::current().is_some()
}

/// The absolute path that `path` is relative to, unless it certainly stays on the machine.
fn starting_point(directory: RawFd, path: &[u8]) -> Option<PathBuf> {
    if path.starts_with(b"/") {
        return may_enter_a_tree(path).then(|| "/".into());
    }
    let (emulated, link) = match directory {
        libc::AT_FDCWD => (cwd::current(), None),
        _ => (descriptors::get_as::<Directory>(directory).map(|open| open.path.clone()), Some(directory)),
    };
    emulated.or_else(|| {
        may_enter_a_tree(path).then_some(())?;
        let link =
            link.map_or("/proc/thread-self/cwd".into(), |number| format!("/proc/thread-self/fd/{number}"));
        Some(OsString::from_vec(rustix::fs::readlink(link, Vec::new()).ok()?.into_bytes()).into())
    })
}

/// Resolves the path of a call like `openat`. `None` leaves the call to the machine as it is.
///
/// A link at the end is followed only if `follow` is set. Outside the emulated trees, `..` is taken literally.
pub fn resolve(directory: RawFd, path: &[u8], follow: bool) -> Option<Result<Target>> {
    (!path.is_empty()).then_some(())?;
    let mut at = starting_point(directory, path)?;
    // The next name is last.
    let mut pending: Vec<Vec<u8>> = names(path).rev().map(Vec::from).collect();
    while !tree::covers(&at) {
        step(&mut at, &pending.pop()?);
    }
    Some(Kernel::current().ok_or(Errno::NOENT).and_then(|kernel| walk(kernel, at, pending, follow)))
}

fn step(at: &mut PathBuf, name: &[u8]) {
    match name {
        b"" | b"." => {}
        b".." => drop(at.pop()),
        name => at.push(OsStr::from_bytes(name)),
    }
}

fn walk(kernel: &'static Kernel, mut at: PathBuf, mut pending: Vec<Vec<u8>>, follow: bool) -> Result<Target> {
    let machine = kernel.lock()?;
    let find = |at: &Path| tree::find(machine.fabric(), at).ok_or(Errno::NOENT);
    loop {
        match tree::covers(&at).then(|| find(&at)).transpose()? {
            // No emulated link leads to itself, so this ends.
            Some(Node::Link(target)) if follow || !pending.is_empty() => {
                at.pop();
                pending.extend(names(target.as_bytes()).rev().map(Vec::from));
            }
            Some(node) if pending.is_empty() => {
                return Ok(Target::Emulated(Entry { kernel, path: at, node }));
            }
            Some(node) => require(matches!(node, Node::Directory(_)), Errno::NOTDIR)?,
            None => {}
        }
        match pending.pop() {
            Some(name) => step(&mut at, &name),
            None => {
                return CString::new(at.into_os_string().into_vec())
                    .map(Target::Host)
                    .map_err(|_| Errno::INVAL);
            }
        }
    }
}
