//! Backends that are loaded at run time.
//!
//! A plugin exports one symbol, a [`Table`] of C functions. [`export_backend!`](crate::export_backend)
//! makes it from any [`Endpoint`](crate::Endpoint), and [`Plugin`] turns it back into one. Only
//! `repr(C)` types cross, so the two sides may come from different compilers. No panic crosses.

mod guest;
mod host;
// Kernels know one layout of queues, so only the mlx5 plugin can use this.
#[doc(hidden)]
pub mod queues;
mod table;

pub use guest::Backend;
#[doc(hidden)]
pub use host::Plugin;
pub use table::{Fault, Filler, Host, RawCard, RawContact, RawSink, Reporter, Setting, Table};

/// Makes this `cdylib` the plugin for a type that implements [`Backend`].
#[macro_export]
macro_rules! export_backend {
    ($backend:ty) => {
        /// The one symbol that Halyard looks for.
        #[unsafe(no_mangle)]
        pub static HALYARD_BACKEND: $crate::plugin::Table = $crate::plugin::Table::of::<$backend>();
    };
}
