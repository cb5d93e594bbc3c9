//! Programs that treat the provider as roughly as real ones may. Each panics if it is let down.

mod duel;
mod lifecycle;
mod loopback;
mod stress;

use std::io;

const USAGE: &str = "usage: ferroce-stress stress REQUESTS [shared|exited|denied|denied-midway]...
       ferroce-stress duel SECONDS [without-membarrier]
       ferroce-stress fork|dlclose LIBRARY|exit|removal";

fn main() -> io::Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let number = |word: &str| word.parse().map_err(|_| io::Error::other(USAGE));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["stress", requests, ref variants @ ..]
            if variants.iter().all(|name| stress::VARIANTS.contains(name)) =>
        {
            stress::run(number(requests)?, variants)
        }
        ["duel", seconds] => duel::run(number(seconds)?, true),
        ["duel", seconds, "without-membarrier"] => duel::run(number(seconds)?, false),
        ["fork"] => lifecycle::fork(),
        ["inherited", descriptors] => lifecycle::inherited(number(descriptors)? as usize),
        ["dlclose", library] => lifecycle::dlclose(library),
        ["exit"] => lifecycle::exit(),
        ["removal"] => lifecycle::removal(),
        _ => Err(io::Error::other(USAGE)),
    }
}
