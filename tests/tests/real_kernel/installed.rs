//! The packages of `tools/package`, and ferroce as the machine's provider. The guest's files are thrown away.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ferroce_tests::{Outcome, Pair, Provider, Setup, artefact, target_directory, workspace};

use crate::network;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";
const CONFIGURATION: &str = "/etc/libibverbs.d";
const PROVIDERS: &str = "/usr/lib/x86_64-linux-gnu/libibverbs";

/// Runs a shell script as root, with no `ferroce run` around it.
fn sh(script: &str) -> Outcome {
    sh_expecting(Provider::Ferroce, script)
}

fn sh_expecting(provider: Provider, script: &str) -> Outcome {
    assert!(
        std::env::var_os("IN_VM").is_some(),
        "this changes the system, so it runs only under tools/in-vm"
    );
    let setup = Setup::kernel().provider(provider);
    let mut command = setup.command("sh");
    command.args(["-ec", script]);
    setup.start(command).wait()
}

/// Puts the stock providers back in charge, also after a failure, for the tests that follow.
struct Restore;

impl Drop for Restore {
    fn drop(&mut self) {
        sh(&format!("'{}' provider disable", artefact("ferroce").display()));
    }
}

/// Everything that decides which provider a program gets: names, modes, owners and the text of the `.driver` files.
fn libibverbs_files() -> BTreeMap<PathBuf, (u32, u32, String)> {
    let entries = [CONFIGURATION, PROVIDERS].into_iter().flat_map(|place| fs::read_dir(place).unwrap());
    let describe = |path: PathBuf| {
        let status = path.symlink_metadata().unwrap();
        let text =
            if path.starts_with(CONFIGURATION) { fs::read_to_string(&path).unwrap() } else { String::new() };
        (path, (status.mode(), status.uid(), text))
    };
    entries.map(|entry| describe(entry.unwrap().path())).collect()
}

/// Moves data over rxe0 between two programs that are started as usual.
fn usual_pingpong(setup: &Setup) -> Pair {
    let port = ferroce_tests::free_port();
    let start = |peer: &str| {
        let mut command = setup.command("ibv_rc_pingpong");
        command.args(format!("-g 1 -c -e -n 5 -p {port} {peer}").split_whitespace());
        setup.start(command)
    };
    let mut server = start("");
    server.wait_for_listener(port);
    let pair = Pair::wait(server, start("127.0.0.1"));
    pair.assert_served().server.assert_omits("invalid data");
    pair
}

#[test]
fn the_deb_runs_programs_and_takes_over_only_when_asked() {
    let (_machine, _restore, before) = (network("plain"), Restore, libibverbs_files());
    // An empty database, because reading the machine's takes the guest very long.
    let database = tempfile::tempdir().unwrap();
    let dpkg = format!("dpkg --admindir={} --force-depends", database.path().display());
    let deb = target_directory().join(format!("package/ferroce_{VERSION}_amd64.deb"));
    sh(&format!("{dpkg} -i '{}'", deb.display())).assert_success();
    assert_eq!(libibverbs_files(), before);
    sh_expecting(Provider::Stock, "ibv_devinfo").assert_served();
    sh("ferroce run -- ibv_devinfo").assert_served().assert_prints("rxe0");
    sh("RDMAV_DRIVERS=/usr/lib/ferroce/libferroce ibv_devinfo").assert_served();

    sh("umask 077; ferroce provider enable; ferroce provider enable").assert_success();
    let link = Path::new(PROVIDERS).join("libferroce-rdmav34.so");
    assert_eq!(link.read_link().unwrap(), Path::new("/usr/lib/ferroce/libferroce.so"));
    usual_pingpong(&Setup::kernel());
    sh_expecting(Provider::Stock, "ferroce run --provider stock -- ibv_devinfo").assert_served();
    sh_expecting(Provider::Stock, "FERROCE_PROVIDER=Stock ibv_devinfo").assert_served();
    // On a ConnectX, and for a user without root: only a program that links libmlx5 keeps it.
    let connectx = Setup::emulated("cx5").provider(Provider::Stock);
    connectx.run("env -u FERROCE_PROVIDER ibv_devinfo").assert_prints("mlx5_0: driven by ferroce");
    connectx.pair("env -u FERROCE_PROVIDER ib_write_bw -x 3 -F -n 10").assert_served();
    sh("ferroce doctor --emulate cx5")
        .assert_success()
        .assert_prints("ferroce is this machine's provider")
        .assert_prints("ib_write_bw")
        .assert_prints("Start those with `ferroce run");

    sh(&format!("{dpkg} -r ferroce")).assert_success();
    assert_eq!(libibverbs_files(), before);
    assert!(!Path::new("/usr/lib/ferroce").exists());
    sh_expecting(Provider::Stock, "ibv_devinfo").assert_served().assert_omits("Warning");
}

#[test]
fn the_tarball_works_wherever_it_is_unpacked() {
    let (_machine, _restore, before) = (network("plain"), Restore, libibverbs_files());
    let place = tempfile::tempdir().unwrap();
    let prefix = place.path().display();
    let tarball = target_directory().join(format!("package/ferroce-{VERSION}-x86_64-linux.tar.gz"));
    sh(&format!("tar -xf '{}' -C {prefix} --strip-components=1", tarball.display())).assert_success();
    let read =
        |file: &str| fs::read(place.path().join(file)).unwrap_or_else(|error| panic!("{file}: {error}"));
    assert_eq!(read("include/ferroce.h"), fs::read(workspace().join("cdylib/include/ferroce.h")).unwrap());
    for interface in [25, 33, 34, 57, 59, 64, 65] {
        assert!(
            read(&format!("lib/ferroce/libferroce-rdmav{interface}.so")) == read("lib/ferroce/libferroce.so")
        );
    }
    sh(&format!("zcat {prefix}/share/man/man1/ferroce-run.1.gz")).assert_success().assert_prints("emulate");
    let complete = "COMP_WORDS=(ferroce run --emulate hip); COMP_CWORD=3; _ferroce ferroce hip --emulate";
    sh(&format!(
        "bash -c '. {prefix}/share/bash-completion/completions/ferroce; {complete}; echo ${{COMPREPLY[*]}}'"
    ))
    .assert_prints("hip08 hip09");
    sh(&format!("{prefix}/bin/ferroce run --emulate hip08 -- ibv_devinfo"))
        .assert_served()
        .assert_prints("hns_0");

    // The machine gets a copy of its own, since this one is where others can write, and may go.
    sh(&format!("{prefix}/bin/ferroce provider enable; rm -r {prefix}/lib")).assert_success();
    sh("ibv_devinfo").assert_served();
    sh(&format!("{prefix}/bin/ferroce provider disable")).assert_success();
    assert_eq!(libibverbs_files(), before);
}

#[test]
fn ferroce_comes_first_in_whatever_order_the_directory_is_read() {
    let (_machine, _restore) = (network("plain"), Restore);
    // A tmpfs lists its files by age, so renaming one moves it to an end.
    let script = format!(
        "mount -t tmpfs none {CONFIGURATION}; cd {CONFIGURATION}; printf 'driver rxe' >rxe.driver
         '{}' provider enable >/dev/null
         for file in rxe ferroce; do
             cp $file.driver new; rm $file.driver; mv new $file.driver
             echo $(ls -U) $(ibv_devinfo 2>&1 | grep -o 'driven by ferroce')
         done",
        artefact("ferroce").display()
    );
    let mut command = Setup::kernel().command("unshare");
    command.args(["--mount", "sh", "-ec", &script]);
    Setup::kernel()
        .start(command)
        .wait()
        .assert_prints("rxe.driver ferroce.driver driven by ferroce")
        .assert_prints("ferroce.driver rxe.driver driven by ferroce");
}

/// Copies libibverbs and its Soft-RoCE provider, with some text replaced, as a later release would have it.
fn later_release(replacements: &[(&str, &str)]) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let edits: String = replacements.iter().map(|(old, new)| format!("s/{old}/{new}/g;")).collect();
    sh(&format!(
        "cd {}; sed '{edits}' {LIBRARIES}/libibverbs.so.1 >libibverbs.so.1.99.99.0
         ln -s libibverbs.so.1.99.99.0 libibverbs.so.1
         sed '{edits}' {PROVIDERS}/librxe-rdmav34.so >$(echo librxe-rdmav34.so | sed '{edits}')",
        directory.path().display()
    ))
    .assert_success();
    directory
}

#[test]
fn the_stock_provider_serves_after_an_upgrade_to_an_unknown_libibverbs() {
    const INTERFACE: (&str, &str) = ("IBVERBS_PRIVATE_34", "IBVERBS_PRIVATE_99");
    let (_machine, _restore) = (network("plain"), Restore);
    let ferroce = format!("'{}'", artefact("ferroce").display());
    sh(&format!("{ferroce} provider enable")).assert_success();
    let enabled = libibverbs_files();
    // A new interface usually brings new file names, and ferroce is then not even loaded.
    for (replacements, message) in [
        (&[INTERFACE][..], "standing aside for the stock providers"),
        (&[INTERFACE, ("-rdmav34", "-rdmav99")], "libferroce-rdmav99.so"),
    ] {
        let release = later_release(replacements);
        let upgraded = Setup::kernel().provider(Provider::Stock).env("LD_LIBRARY_PATH", release.path());
        usual_pingpong(&upgraded).server.assert_prints(message);
        let doctor = upgraded.ferroce("doctor");
        doctor.assert_success().assert_prints("ferroce is enabled for this machine, but rxe serves rxe0");
        doctor.assert_prints(message);
        if replacements.len() > 1 {
            upgraded
                .ferroce("provider enable")
                .assert_failure()
                .assert_prints("does not know libibverbs 99.0");
        }
    }
    Setup::emulated("cx5").ferroce("provider disable").assert_failure().assert_prints("run this as root");
    assert_eq!(libibverbs_files(), enabled);
}
