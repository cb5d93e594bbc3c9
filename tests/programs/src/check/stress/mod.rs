//! Many threads at once, and what may happen to a process meanwhile. Each check panics if the provider fails it.

mod duel;
mod lifecycle;
mod loopback;
mod threads;

use std::io;

const USAGE: &str = "usage: ferroce-check stress threads REQUESTS [shared|exited|denied|denied-midway]...
       ferroce-check stress duel SECONDS [without-membarrier]
       ferroce-check stress fork|dlclose LIBRARY|exit|removal";

pub fn run(arguments: &[&str]) -> io::Result<()> {
    let number = |word: &str| word.parse().map_err(|_| io::Error::other(USAGE));
    match *arguments {
        ["threads", requests, ref variants @ ..]
            if variants.iter().all(|name| threads::VARIANTS.contains(name)) =>
        {
            threads::run(number(requests)?, variants)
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
