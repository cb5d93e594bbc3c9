//! A `/tmp` for the programs of one test.
//!
//! perftest and `ibv_xsrq_pingpong` open files of fixed names there, and fail if another user has left one.

use std::ffi::{CStr, CString};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::ptr::null;

use tempfile::TempDir;

use crate::artefacts::{cache, is_root, target_directory, workspace};
use crate::confinement::check;

/// A directory, and how a child mounts it on `/tmp`.
#[derive(Debug)]
pub(crate) struct PrivateTmp {
    _directory: TempDir,
    /// Each source and its mount point, in order.
    mounts: Vec<[CString; 2]>,
    /// The user's and the group's map, if the child needs a user namespace to mount.
    id_maps: Option<[String; 2]>,
}

impl PrivateTmp {
    pub fn new() -> io::Result<Self> {
        let directory = tempfile::tempdir()?;
        fs::set_permissions(&directory, Permissions::from_mode(0o1777))?;
        let text = |path: &Path| CString::new(path.as_os_str().as_bytes()).expect("a path has no NUL");
        let mut mounts = Vec::new();
        // A checkout, a build or a cache under /tmp stays visible.
        for needed in [workspace().to_owned(), target_directory(), cache()] {
            if let (Ok(inside), true) = (needed.strip_prefix("/tmp"), needed.exists()) {
                let mount_point = directory.path().join(inside);
                fs::create_dir_all(&mount_point)?;
                mounts.push([text(&needed), text(&mount_point)]);
            }
        }
        mounts.push([text(directory.path()), c"/tmp".into()]);
        // SAFETY: neither call has preconditions.
        let ids = unsafe { [libc::geteuid(), libc::getegid()] };
        let id_maps = (!is_root()).then(|| ids.map(|id| format!("{id} {id} 1")));
        Ok(Self { _directory: directory, mounts, id_maps })
    }

    /// For a child, between `fork` and `exec`. Where namespaces are forbidden, it keeps the system's `/tmp`.
    pub fn enter(&self) -> io::Result<()> {
        let user = if self.id_maps.is_some() { libc::CLONE_NEWUSER } else { 0 };
        // SAFETY: it changes only this process's namespaces.
        if unsafe { libc::unshare(libc::CLONE_NEWNS | user) } != 0 {
            return Ok(());
        }
        if let Some([users, groups]) = &self.id_maps {
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", users)?;
            write(c"/proc/self/gid_map", groups)?;
        }
        mount(c"none", c"/", libc::MS_SLAVE)?;
        self.mounts.iter().try_for_each(|[source, mount_point]| mount(source, mount_point, libc::MS_BIND))
    }
}

fn mount(source: &CStr, mount_point: &CStr, flags: libc::c_ulong) -> io::Result<()> {
    // SAFETY: both are C strings, and these flags take neither a type nor data.
    check(unsafe { libc::mount(source.as_ptr(), mount_point.as_ptr(), null(), flags | libc::MS_REC, null()) })
}

/// Writes a file without allocating, which a child of a threaded process may not do.
fn write(file: &CStr, text: &str) -> io::Result<()> {
    // SAFETY: a C string, and a buffer of that length. `exec` closes the descriptor.
    let written = unsafe {
        libc::write(
            libc::open(file.as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC),
            text.as_ptr().cast(),
            text.len(),
        )
    };
    check(written.min(0) as libc::c_int)
}
