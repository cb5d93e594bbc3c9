//! Reading and writing netlink messages and their attributes.

use ferroce_kernel_abi::netlink::{nlattr, nlmsghdr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Errno, Result};

const ALIGNMENT: usize = 4;

/// One message from the program.
pub struct Request<'a> {
    pub header: nlmsghdr,
    pub body: &'a [u8],
}

/// Takes a record of `length` bytes, with its padding, off the front of `bytes`. Gives what follows its header.
fn take<'a>(bytes: &mut &'a [u8], header: usize, length: usize) -> Option<&'a [u8]> {
    let body = bytes.get(header..length)?;
    *bytes = bytes.get(length.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
    Some(body)
}

impl<'a> Request<'a> {
    /// The messages of a datagram, up to the first that is malformed.
    pub fn all_in(mut datagram: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (header, _) = nlmsghdr::read_from_prefix(datagram).ok()?;
            Some(Self {
                header,
                body: take(&mut datagram, size_of::<nlmsghdr>(), header.nlmsg_len as usize)?,
            })
        })
    }

    /// The value of an attribute. If it is repeated, the last counts.
    pub fn bytes(&self, kind: u16) -> Option<&'a [u8]> {
        let mut rest = self.body;
        let attributes = std::iter::from_fn(|| {
            let (header, _) = nlattr::read_from_prefix(rest).ok()?;
            Some((header.nla_type, take(&mut rest, size_of::<nlattr>(), header.nla_len.into())?))
        });
        attributes
            .filter(|(found, _)| found & libc::NLA_TYPE_MASK as u16 == kind)
            .last()
            .map(|(_, value)| value)
    }

    /// The value of an attribute of 32 bits. Fails if it is shorter.
    pub fn number(&self, kind: u16) -> Result<Option<u32>> {
        let read = |bytes| u32::read_from_prefix(bytes).map(|(number, _)| number).map_err(|_| Errno::RANGE);
        self.bytes(kind).map(read).transpose()
    }
}

/// The attributes of a reply, or of a nested attribute.
#[derive(Default)]
pub struct Attributes(pub Vec<u8>);

impl Attributes {
    pub fn with(mut self, kind: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        let header = nlattr { nla_len: (size_of::<nlattr>() + size_of_val(value)) as u16, nla_type: kind };
        self.0.extend(header.as_bytes().iter().chain(value.as_bytes()));
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub fn with_optional(self, kind: u16, value: Option<impl IntoBytes + Immutable>) -> Self {
        match value {
            Some(value) => self.with(kind, &value),
            None => self,
        }
    }

    pub fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, format!("{text}\0").as_bytes())
    }

    /// Adds an attribute `table` that holds an attribute `entry` for each of `entries`.
    pub fn with_table(self, (table, entry): (u16, u16), entries: impl IntoIterator<Item = Self>) -> Self {
        let rows = entries.into_iter().fold(Self::default(), |rows, row| rows.with(entry, &row.0[..]));
        self.with(table, &rows.0[..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_datagram_that_is_cut_short_anywhere_gives_only_its_whole_messages() {
        let body = Attributes::default().with_text(2, "odd length").with(1, &7u32).with(3, &1u8).0;
        let length = size_of::<nlmsghdr>() + body.len();
        let message =
            [nlmsghdr { nlmsg_len: length as u32, ..Default::default() }.as_bytes(), &body].concat();
        let datagram = message.repeat(2);
        for end in 0..=datagram.len() {
            let requests = Request::all_in(&datagram[..end]);
            let numbers = Vec::from_iter(requests.map(|request| [1, 3, 4].map(|kind| request.number(kind))));
            assert_eq!(numbers, vec![[Ok(Some(7)), Err(Errno::RANGE), Ok(None)]; end / length]);
        }
        assert_eq!(Request::all_in(&[0; 64]).count(), 0);
    }
}
