//! Results as the words of a transcript.

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::net::Ipv6Addr;

use ferroce_verbs::abi::*;
use ferroce_verbs::{Context, Qp, library, status_text};

unsafe extern "C" {
    safe fn strerrorname_np(code: c_int) -> *const c_char;
}

/// A string that a C library keeps for good.
///
/// # Safety
/// `text` is null or a C string.
pub unsafe fn c_text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { "?".into() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

pub fn errno_name(code: i32) -> String {
    // SAFETY: the result is null or a static string.
    unsafe { c_text(strerrorname_np(code)) }
}

/// `ok`, or the name of the errno value.
pub fn verdict<T>(result: Result<T, impl Into<io::Error>>) -> String {
    match result.map_err(Into::into) {
        Ok(_) => "ok".into(),
        Err(error) => error.raw_os_error().map_or(error.to_string(), errno_name),
    }
}

pub fn gid(gid: ibv_gid) -> Ipv6Addr {
    // SAFETY: every member of the union is plain bytes.
    unsafe { gid.raw }.into()
}

/// The completions' statuses, in the order of their requests' numbers.
pub fn statuses(mut completions: Vec<ibv_wc>) -> String {
    completions.sort_by_key(|completion| completion.wr_id);
    completions.iter().map(|completion| status_text(completion.status)).collect::<Vec<_>>().join(", ")
}

pub fn state(qp: &Qp) -> io::Result<&'static str> {
    Ok(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][qp.query(IBV_QP_STATE)?.0.qp_state as usize])
}

pub fn async_event_name(kind: ibv_event_type) -> io::Result<String> {
    // SAFETY: the result is a static string.
    Ok(unsafe { c_text((library()?.ibv_event_type_str)(kind)) })
}

pub fn port_state(context: &Context) -> io::Result<&'static str> {
    Ok(if context.query_port(1)?.state == IBV_PORT_ACTIVE { "active" } else { "down" })
}
