//! Every Halyard setting, as one typed table, and the logger.
//!
//! Settings come in layers, each over the one before: defaults, the site file, the environment,
//! and the program.
//!
//! ```
//! let mut settings = halyard_config::Settings::load()?;
//! settings.set("SHM_EAGER_LIMIT", "64KiB")?;
//! assert_eq!(settings.shm_eager_limit, 65536);
//! # Ok::<(), halyard_config::Error>(())
//! ```

mod backends;
mod error;
mod kind;
mod layers;
pub mod log;
pub mod mlx5;
#[doc(hidden)]
pub mod psm2;
mod row;
mod table;

pub use backends::Backends;
pub use error::Error;
#[doc(hidden)]
pub use kind::{format_size, parse_size};
pub use row::{Entry, Origin};
pub use table::{Fallback, LockPolicy, Settings};
