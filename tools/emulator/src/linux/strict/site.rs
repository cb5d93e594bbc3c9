//! Where in the program a request was posted.

use std::backtrace::Backtrace;
use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::linux::checkers::Unchecked;

/// How many return addresses tell one site from another. The first three or so are the emulator's own.
const DEPTH: usize = 9;

pub(super) type ReturnAddresses = [usize; DEPTH];

/// A call in the program or in one of its libraries.
struct Frame {
    address: usize,
    /// The file that holds it and its offset there, as `addr2line` takes them.
    place: String,
}

/// The calls that led to a post.
pub struct Site {
    /// They are equal for equal sites of different threads.
    pub(super) addresses: ReturnAddresses,
    frames: Vec<Frame>,
    /// It has the names, files and lines, which it looks up only when it is printed.
    backtrace: Backtrace,
}

/// The path and the base address of the loaded file that has this address.
fn module_of(address: usize) -> Option<(String, usize)> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success dladdr fills in `info`, with a C string for the path.
    unsafe {
        (libc::dladdr(address as *const c_void, info.as_mut_ptr()) != 0).then_some(())?;
        let info = info.assume_init();
        Some((CStr::from_ptr(info.dli_fname).to_string_lossy().into(), info.dli_fbase as usize))
    }
}

impl Site {
    /// The caller's.
    #[inline(always)]
    pub fn here() -> Arc<Self> {
        thread_local!(static KNOWN: RefCell<HashMap<ReturnAddresses, Arc<Site>>> = RefCell::default());
        let (_unchecked, mut addresses) = (Unchecked::begin(), [0; DEPTH]);
        // SAFETY: the array has room for this many addresses.
        unsafe { libc::backtrace(addresses.as_mut_ptr().cast(), DEPTH as _) };
        let known = KNOWN.try_with(|known| {
            Some(
                known.try_borrow_mut().ok()?.entry(addresses).or_insert_with(|| Self::new(addresses)).clone(),
            )
        });
        known.ok().flatten().unwrap_or_else(|| Self::new(addresses))
    }

    #[cold]
    fn new(addresses: ReturnAddresses) -> Arc<Self> {
        let own = module_of(Self::new as *const () as usize).map(|(_, base)| base);
        let calls: Vec<_> =
            addresses.into_iter().filter_map(|address| Some((address, module_of(address)?))).collect();
        // A sanitizer's `backtrace` comes before the emulator's frames. A test that links the emulator has no others.
        let is_own = |(_, (_, base)): &&(usize, (String, usize))| Some(*base) == own;
        let callers = calls.iter().skip_while(|call| !is_own(call)).skip_while(is_own);
        // The call is just before the address that it returns to.
        let frames = callers.map(|(address, (path, base))| Frame {
            address: *address,
            place: format!("{path}+{:#x}", address - 1 - base),
        });
        Arc::new(Self { addresses, frames: frames.collect(), backtrace: Backtrace::force_capture() })
    }

    /// A line for each function, inlined ones included, from the innermost out to `main`.
    pub(super) fn lines(&self) -> Vec<String> {
        let (text, mut lines) = (format!("{:#}", self.backtrace), Vec::new());
        let symbols = symbols(&text);
        for frame in &self.frames {
            let mut known = symbols.iter().filter(|symbol| symbol.address == frame.address).peekable();
            if known.peek().is_none() {
                lines.push(frame.place.clone());
            }
            for symbol in known {
                lines.push(match symbol.source {
                    Some(source) => format!("{} at {source}", symbol.name),
                    None => format!("{} ({})", symbol.name, frame.place),
                });
                if symbol.name == "main" {
                    return lines;
                }
            }
        }
        lines
    }
}

#[derive(Debug, PartialEq)]
struct Symbol<'a> {
    address: usize,
    name: &'a str,
    /// File, line and column.
    source: Option<&'a str>,
}

/// The named functions in the alternate form of a [`Backtrace`], which gives no other access to them.
fn symbols(backtrace: &str) -> Vec<Symbol<'_>> {
    let mut symbols = Vec::<Symbol>::new();
    for line in backtrace.lines().map(str::trim) {
        if let (Some(source), Some(last)) = (line.strip_prefix("at "), symbols.last_mut()) {
            last.source = Some(source);
        } else if let Some((address, name)) =
            line.split_once("0x").and_then(|(_, rest)| rest.split_once(" - "))
        {
            symbols.push(Symbol {
                address: usize::from_str_radix(address, 16).unwrap_or(0),
                name,
                source: None,
            });
        }
    }
    symbols.retain(|symbol| symbol.name != "<unknown>");
    symbols
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_librarys_backtraces_are_still_understood() {
        let (text, line) = (format!("{:#}", Backtrace::force_capture()), line!());
        let symbols = symbols(&text);
        let this = symbols.iter().find(|symbol| symbol.name.contains("are_still_understood")).expect(&text);
        assert!(this.address != 0 && this.source.unwrap().contains(&format!("site.rs:{line}:")), "{text}");
    }
}
