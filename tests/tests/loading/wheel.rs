//! An extension module with private copies of rdma-core's libraries, renamed as auditwheel renames them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ferroce_tests::{Outcome, RdmaCore, Setup, compile, scratch};
use tempfile::TempDir;

/// A libibverbs with this edit finds no `.driver` file, as on a machine without the stock providers.
pub const NO_DRIVER_FILES: (&str, &str) = ("/etc/libibverbs.d", "/not/libibverbs.d");
/// With this one, it and its providers have a private interface that ferroce does not know.
pub const UNKNOWN_INTERFACE: (&str, &str) = ("IBVERBS_PRIVATE_", "IBVERBS_PRIVATE9");

pub struct Wheel {
    pub directory: TempDir,
    pub module: PathBuf,
}

impl Wheel {
    /// Bundles libibverbs, libmlx5 and libmlx4, with `suffix` in their names: `libmlx5{suffix}.so.1`.
    pub fn new(release: RdmaCore, suffix: &str, edit: Option<(&str, &str)>) -> Self {
        Self::of(&["ibverbs", "mlx5", "mlx4"], release, suffix, edit)
    }

    /// Bundles only the system's libibverbs, which finds no provider.
    pub fn without_providers(suffix: &str) -> Self {
        Self::of(&["ibverbs"], RdmaCore::System, suffix, Some(NO_DRIVER_FILES))
    }

    fn of(libraries: &[&str], release: RdmaCore, suffix: &str, edit: Option<(&str, &str)>) -> Self {
        let directory = scratch();
        let system = ferroce_verbs::library_path().expect("libibverbs").with_file_name("");
        let origin = release.prefix().map_or(system, |prefix| prefix.join("lib"));
        let rename = |file: &Path| {
            for library in libraries {
                let (old, new) = (format!("lib{library}.so.1"), format!("lib{library}{suffix}.so.1"));
                patchelf(file, &["--replace-needed", &old, &new]);
            }
            // The second place has the release's own libnl.
            patchelf(file, &["--set-rpath", &format!("$ORIGIN:{}", origin.display())]);
        };
        for library in libraries {
            let name = format!("lib{library}{suffix}.so.1");
            let copy = directory.path().join(&name);
            let contents = fs::read(origin.join(format!("lib{library}.so.1"))).expect("the library");
            fs::write(&copy, edited(contents, edit)).expect("a copy");
            patchelf(&copy, &["--set-soname", &name]);
            rename(&copy);
        }
        let mut flags = vec!["-shared", "-fPIC", "-libverbs"];
        if libraries.contains(&"mlx5") {
            flags.extend(["-DDIRECT_VERBS", "-lmlx5", "-lmlx4"]);
        }
        let module = compile("tests/tests/loading/module.c", directory.path(), &flags);
        rename(&module);
        Self { directory, module }
    }
}

fn edited(mut contents: Vec<u8>, edit: Option<(&str, &str)>) -> Vec<u8> {
    if let Some((old, new)) = edit {
        for at in memchr::memmem::find_iter(&contents, old).collect::<Vec<_>>() {
            contents[at..][..old.len()].copy_from_slice(new.as_bytes());
        }
    }
    contents
}

fn patchelf(file: &Path, arguments: &[&str]) {
    let status = Command::new("patchelf").args(arguments).arg(file).status().expect("patchelf is installed");
    assert!(status.success(), "patchelf {arguments:?} {}", file.display());
}

/// Runs `importer.c` under `ferroce run`, with `environment` set inside that.
pub fn import(setup: &Setup, environment: &[&str], arguments: &[&Path]) -> Outcome {
    let directory = scratch();
    let importer = compile("tests/tests/loading/importer.c", directory.path(), &["-ldl"]);
    let command = ["env"].iter().chain(environment).map(Path::new);
    setup.spawn(command.chain([&*importer]).chain(arguments.iter().copied())).wait()
}
