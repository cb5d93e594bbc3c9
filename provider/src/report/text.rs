//! Text without allocation: an explanation may be about memory having run out.

use std::ffi::CStr;
use std::fmt::{self, Display, Write};
use std::io::Read;

use crate::ffi::output;

/// A C string of fewer than `N` bytes. What does not fit is dropped.
pub struct Text<const N: usize> {
    bytes: [u8; N],
    length: usize,
}

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        Self { bytes: [0; N], length: 0 }
    }
}

impl<const N: usize> Text<N> {
    pub fn of(content: impl Display) -> Self {
        let mut text = Self::default();
        let _ = write!(text, "{content}");
        text
    }

    /// The start of a file in /sys or /proc, without its line end. Empty if it cannot be read.
    pub fn read(path: impl Display) -> Self {
        let (mut text, file) =
            (Self::default(), output::open(Text::<192>::of(path).as_c_str(), libc::O_RDONLY));
        let length = file.and_then(|mut file| file.read(&mut text.bytes[..N - 1]).ok()).unwrap_or(0);
        text.length = text.bytes[..length].trim_ascii_end().len();
        text.bytes[text.length] = 0;
        text
    }

    pub fn clear(&mut self) {
        self.bytes[..self.length].fill(0);
        self.length = 0;
    }

    /// Makes it one line.
    pub fn join_lines(&mut self) {
        self.bytes[..self.length]
            .iter_mut()
            .for_each(|byte| *byte = if *byte == b'\n' { b' ' } else { *byte });
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    pub fn as_str(&self) -> &str {
        self.as_bytes().utf8_chunks().next().map_or("", |chunk| chunk.valid())
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

impl<const N: usize> Write for Text<N> {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        let fitting = piece.floor_char_boundary(N - 1 - self.length);
        self.bytes[self.length..][..fitting].copy_from_slice(&piece.as_bytes()[..fitting]);
        self.length += fitting;
        if fitting == piece.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

/// Writes the first few items with commas between them, and counts the rest.
pub fn list(out: &mut dyn Write, items: &mut dyn Iterator<Item = impl Display>) -> fmt::Result {
    const SHOWN: usize = 8;
    for (position, item) in items.take(SHOWN).enumerate() {
        write!(out, "{}{item}", if position == 0 { "" } else { ", " })?;
    }
    match items.count() {
        0 => Ok(()),
        rest => write!(out, " and {rest} more"),
    }
}

/// A number and a noun that has a regular plural.
pub fn count(number: impl Into<u64>, noun: &str) -> impl Display {
    let number = number.into();
    fmt::from_fn(move |out| write!(out, "{number} {noun}{}", if number == 1 { "" } else { "s" }))
}

/// A size in the largest unit that keeps it exact.
pub fn size(bytes: u64) -> impl Display {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|(shift, _)| bytes != 0 && bytes.trailing_zeros() >= *shift);
    fmt::from_fn(move |out| match unit {
        Some((shift, unit)) => write!(out, "{} {unit}", bytes >> shift),
        None => count(bytes, "byte").fmt(out),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_does_not_fit_is_cut_between_characters() {
        assert_eq!(Text::<6>::of("abcdé").as_c_str(), c"abcd");
        assert_eq!(Text::<7>::of("abcdé").as_str(), "abcdé");
    }

    #[test]
    fn sizes_and_lists_read_as_people_write_them() {
        let sizes = [0, 1, 1536, 65536, 3 << 20].map(|bytes| size(bytes).to_string());
        assert_eq!(sizes, ["0 bytes", "1 byte", "1536 bytes", "64 KiB", "3 MiB"]);
        assert_eq!(
            fmt::from_fn(|out| list(out, &mut (0..10))).to_string(),
            "0, 1, 2, 3, 4, 5, 6, 7 and 2 more"
        );
    }
}
