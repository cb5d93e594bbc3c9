//! Where the built programs and the cached peers are, for a user without root.

use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, io};

pub(crate) fn is_root() -> bool {
    // SAFETY: geteuid has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is in the workspace")
}

/// Where cargo builds.
pub fn target_directory() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// The directory that `tools/lib/install.sh` fills. Root's is outside its home, which `nobody` cannot enter.
pub fn cache() -> PathBuf {
    let base = match env::var_os("XDG_CACHE_HOME") {
        _ if is_root() => PathBuf::from("/var/cache"),
        Some(base) => PathBuf::from(base),
        None => env::home_dir().expect("a home directory").join(".cache"),
    };
    base.join("ferroce")
}

/// A file that `cargo build --release` made, such as `ferroce` or `libferroce.so`.
pub fn artefact(name: &str) -> PathBuf {
    // `ferroce` finds its libraries beside itself, so they all move together.
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
        let release = target_directory().join("release");
        let files = fs::read_dir(&release).expect("run `cargo build --release` first");
        let mut directory = release;
        for file in files.map(|entry| entry.expect("a directory entry").path()) {
            if file.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o100 != 0) {
                directory = reachable(&file);
                directory.pop();
            }
        }
        directory
    });
    let path = DIRECTORY.join(name);
    assert!(path.exists(), "{name} is not built: run `cargo build --release` first");
    path
}

/// `file`, or a copy of it if the user that programs run as cannot get at it.
pub fn reachable(file: &Path) -> PathBuf {
    let open_to_all = |path: &Path| {
        let needed = if path.is_dir() { 0o001 } else { 0o004 };
        path.metadata().is_ok_and(|meta| meta.permissions().mode() & needed != 0)
    };
    if !is_root() || file.ancestors().all(open_to_all) {
        return file.to_owned();
    }
    stage(file).unwrap_or_else(|error| panic!("cannot copy {}: {error}", file.display()))
}

fn stage(file: &Path) -> io::Result<PathBuf> {
    let origin = BuildHasherDefault::<DefaultHasher>::new().hash_one(file.parent());
    let directory = cache().join(format!("staged-{origin:016x}"));
    fs::create_dir_all(&directory)?;
    fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
    let copy = directory.join(file.file_name().expect("a file"));
    let modified = file.metadata()?.modified()?;
    if copy.metadata().and_then(|meta| meta.modified()).ok() != Some(modified) {
        // Another process writes it: a descriptor open for writing here could leak into a child that
        // another thread is starting, and running the copy would then fail with ETXTBSY.
        let lock = File::open(&directory)?;
        lock.lock()?;
        let status = std::process::Command::new("install").arg("-pm755").arg(file).arg(&copy).status()?;
        lock.unlock()?;
        assert!(status.success(), "cannot copy {}", file.display());
    }
    Ok(copy)
}
