//! `ferroce provider`: makes ferroce the machine's provider, through libibverbs' `.driver` files, and undoes that.
//!
//! The provider that loads first gets a device. libibverbs loads the files' `driver` lines in the reverse of the order
//! in which it read them, and reads the directory in no particular order. So a file of our own is not enough: only a
//! later line in a stock provider's own file is sure to load before it. The stock lines stay, and serve whenever
//! ferroce does not.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::doctor::library::{Libibverbs, driver_names, entries, file_name, provider_name};
use crate::libraries::{Library, PROVIDER, write_library};

/// The stock providers whose devices ferroce drives.
const REPLACED: [&str; 4] = ["mlx5", "mlx4", "hns", "rxe"];
const OWN_FILE: &str = "ferroce.driver";
/// Starts a comment in `ferroce.driver` that names a directory which `enable` made, so that `disable` removes it.
const CREATED: &str = "# Created for ferroce: ";
/// What `enable` appends to a stock `.driver` file. It starts with a newline, in case the file ends without one.
const ADDITION: &str = "\n# `ferroce provider disable` takes out this line and the next.\ndriver ferroce\n";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Have libibverbs load ferroce ahead of the stock providers, in every program. Needs root
    Enable,
    /// Undo that, and leave libibverbs' files as they were
    Disable,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let libibverbs = Libibverbs::find()?;
    let changes = match args.action {
        Action::Enable => enable(&libibverbs)?,
        Action::Disable => disable(&libibverbs)?,
    };
    let summary = match args.action {
        Action::Enable => {
            "Programs that start from now on get ferroce. `ferroce doctor` names the exceptions."
        }
        Action::Disable if changes.0.is_empty() => "ferroce was not the machine's provider.",
        Action::Disable => "Programs that start from now on get the stock providers.",
    };
    writeln!(io::stdout(), "{}{summary}", changes.0)?;
    Ok(ExitCode::SUCCESS)
}

/// What has been done, a line for each file.
#[derive(Default)]
struct Changes(String);

impl Changes {
    fn note(&mut self, verb: &str, path: &Path, outcome: io::Result<()>) -> Result<()> {
        let denied = outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
        let hint = if denied { " (run this as root)" } else { "" };
        outcome.with_context(|| format!("cannot {verb} {}{hint}", path.display()))?;
        self.0 += &format!("{verb:<7}{}\n", path.display());
        Ok(())
    }
}

fn enable(libibverbs: &Libibverbs) -> Result<Changes> {
    let library = Library::find(PROVIDER)?;
    let contents = library.contents()?;
    let suffixes = suffixes(&contents);
    ensure!(
        suffixes.contains(&libibverbs.provider_suffix),
        "this ferroce does not know libibverbs {}, whose providers end in {}; nothing was changed",
        libibverbs.release,
        libibverbs.provider_suffix
    );
    let directory =
        libibverbs.provider_directory.as_ref().context("libibverbs has no directory for providers")?;
    disable(libibverbs)?;

    let mut changes = Changes::default();
    let mut make_changes = || {
        // A machine that has no stock provider has neither of their directories.
        let mut own_text = String::from("driver ferroce\n");
        for missing in [directory, &libibverbs.configuration].into_iter().filter(|place| !place.exists()) {
            changes.note(
                "create",
                missing,
                fs::create_dir(missing).and_then(|()| set_mode(missing, 0o755)),
            )?;
            own_text += &format!("{CREATED}{}\n", missing.display());
        }
        let target = match &library {
            Library::File(path) if is_system_file(path) => path.clone(),
            _ => {
                let copy = directory.join(PROVIDER);
                changes.note("create", &copy, write_library(&copy, &contents)).map(|()| copy)?
            }
        };
        for link in suffixes.iter().map(|suffix| directory.join(format!("libferroce{suffix}"))) {
            changes.note("create", &link, symlink(&target, &link))?;
        }
        for (path, text) in configuration(libibverbs) {
            if driver_names(&text).any(|name| REPLACED.contains(&&*provider_name(Path::new(name)))) {
                changes.note("extend", &path, overwrite(&path, &(text + ADDITION)))?;
            }
        }
        let own = libibverbs.configuration.join(OWN_FILE);
        changes.note("create", &own, fs::write(&own, own_text).and_then(|()| set_mode(&own, 0o644)))
    };
    make_changes().inspect_err(|_| drop(disable(libibverbs)))?;
    Ok(changes)
}

fn disable(libibverbs: &Libibverbs) -> Result<Changes> {
    let (mut changes, mut created) = (Changes::default(), Vec::new());
    for (path, text) in configuration(libibverbs) {
        if file_name(&path) == OWN_FILE {
            created.extend(text.lines().filter_map(|line| line.strip_prefix(CREATED)).map(PathBuf::from));
            changes.note("remove", &path, fs::remove_file(&path))?;
        } else if text.contains(ADDITION) {
            changes.note("trim", &path, overwrite(&path, &without_addition(&text)))?;
        }
    }
    let providers = libibverbs.provider_directory.iter().flat_map(entries);
    for path in providers.filter(|path| provider_name(path) == "ferroce") {
        changes.note("remove", &path, fs::remove_file(&path))?;
    }
    for directory in created.iter().filter(|directory| directory.is_dir() && entries(directory).is_empty()) {
        changes.note("remove", directory, fs::remove_dir(directory))?;
    }
    Ok(changes)
}

/// Whatever the umask, every user's programs must be able to read what we make.
fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, PermissionsExt::from_mode(mode))
}

fn without_addition(text: &str) -> String {
    let mut kept = String::new();
    for piece in text.split(ADDITION) {
        // Lines that someone has added since must stay lines of their own.
        if !piece.is_empty() && !kept.is_empty() && !kept.ends_with('\n') {
            kept.push('\n');
        }
        kept += piece;
    }
    kept
}

/// Each file that libibverbs reads, with its text.
fn configuration(libibverbs: &Libibverbs) -> impl Iterator<Item = (PathBuf, String)> {
    let files = entries(&libibverbs.configuration).into_iter();
    files.filter_map(|path| fs::read_to_string(&path).ok().map(|text| (path, text)))
}

/// The file keeps its owner, mode and labels, and a program that starts meanwhile never finds it empty.
fn overwrite(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    file.write_all(text.as_bytes())?;
    file.set_len(text.len() as u64)
}

/// Whether only root can change the file and everyone can read it, as a package's. A link to it then follows upgrades.
fn is_system_file(path: &Path) -> bool {
    let is_installed = path.parent().is_some_and(|directory| directory.ends_with("lib/ferroce"));
    let guarded = |place: &Path| place.metadata().is_ok_and(|it| it.uid() == 0 && it.mode() & 0o026 == 0o004);
    is_installed && path.ancestors().all(guarded)
}

/// The `-rdmavN.so` suffixes that the provider serves: one for each `verbs_register_driver_N` that it exports.
fn suffixes(provider: &[u8]) -> BTreeSet<String> {
    let symbols = provider.split(|&byte| byte == 0).filter_map(|text| str::from_utf8(text).ok());
    let versions =
        symbols.filter_map(|symbol| symbol.strip_prefix("verbs_register_driver_")?.parse::<u32>().ok());
    versions.map(|version| format!("-rdmav{version}.so")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_addition_comes_out_exactly() {
        for original in ["driver rxe\n", "driver rxe", "# ours\n\ndriver rxe\n\n"] {
            let extended = format!("{original}{ADDITION}");
            assert_eq!(driver_names(&extended).collect::<Vec<_>>(), ["rxe", "ferroce"]);
            assert_eq!(without_addition(&extended), original);
        }
    }

    #[test]
    fn lines_added_since_are_kept() {
        for original in ["driver rxe\n", "driver rxe"] {
            assert_eq!(
                without_addition(&format!("{original}{ADDITION}driver siw\n")),
                "driver rxe\ndriver siw\n"
            );
        }
    }
}
