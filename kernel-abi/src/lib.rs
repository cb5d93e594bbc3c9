//! Every byte layout that ferroce shares with the kernel or a NIC. Data only.
#![no_std]
#![forbid(unsafe_code)]

/// Reserved fields must be zero, so zero is every layout's default.
macro_rules! zeroed_default {
    ($name:ident) => {
        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    };
}

/// Declares C layouts. Each states its size, and a field may state its offset (`name: Type = 8`).
macro_rules! layouts {
    ($($(#[$meta:meta])* pub struct $name:ident: $size:literal {
        $($(#[$field_meta:meta])* pub $field:ident: $type:ty $(= $offset:literal)?,)*
    })*) => {$(
        $(#[$meta])*
        #[repr(C)]
        #[derive(Debug, Copy, Clone, PartialEq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout)]
        #[allow(missing_docs, non_camel_case_types)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }
        zeroed_default!($name);
        const _: () = {
            assert!(size_of::<$name>() == $size);
            $($(assert!(core::mem::offset_of!($name, $field) == $offset);)?)*
        };
    )*};
}

mod bindings;
pub mod connectx;
pub mod gid;
pub mod hns;
pub mod mlx4;
pub mod mlx5;
pub mod netlink;
pub mod rdma_cm;
pub mod rxe;
pub mod uverbs;
