//! The verbs programs that the tests run under `ferroce run`. The first argument chooses a module.

mod emulator;
mod features;
mod parity;
mod peers;
mod regressions;
mod scenarios;
mod stress;

use std::{env, io};

fn main() -> io::Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["features", ref rows @ ..] => features::run(rows),
        ["mistake", name] => scenarios::mistakes::run(name),
        ["parity", ref arguments @ ..] => parity::run(arguments),
        ["peers", role] => peers::run(role),
        ["regression", name, ref transports @ ..] => regressions::run(name, transports),
        ["scenario", name] => scenarios::run(name),
        ["scenario", "dying_client", port] => scenarios::dying_client(port),
        ["stress", ref arguments @ ..] => stress::run(arguments),
        _ => Err(io::Error::other(
            "usage: ferroce-check features|mistake|parity|peers|regression|scenario|stress …",
        )),
    }
}
