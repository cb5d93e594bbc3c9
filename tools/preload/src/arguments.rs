//! The pointers that a program passes to the C library.
//!
//! These types have no constructor that safe code can give a pointer to. A value comes only as the argument of an
//! exported function, whose C contract makes it valid for the call.

use std::ffi::{CStr, c_char, c_int};

/// A C string, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub(crate) const EMPTY: Self = Self(c"".as_ptr());

    /// Its bytes. Null, which stands where a descriptor names the file, has none.
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: it is a C string for as long as the call lasts.
        if self.0.is_null() { b"" } else { unsafe { CStr::from_ptr(self.0) }.to_bytes() }
    }

    pub(crate) fn as_ptr(self) -> *const c_char {
        self.0
    }
}

/// Room for an answer, or null.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Stores the answer. Fails as Linux does on null.
    pub(crate) fn write(&self, value: T) -> ferroce_emulator::Result<()> {
        ferroce_emulator::require(!self.0.is_null(), ferroce_emulator::Errno::FAULT)?;
        // SAFETY: the program has room for a `T` there.
        unsafe { self.0.write(value) };
        Ok(())
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.0
    }
}

/// An open directory stream, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Stream(*mut libc::DIR);

impl Stream {
    pub(crate) fn descriptor(self) -> Option<c_int> {
        // SAFETY: it is an open stream.
        (!self.0.is_null()).then(|| unsafe { libc::dirfd(self.0) })
    }
}
