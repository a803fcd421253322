//! The `mlx5` plugin. It makes a ConnectX's queues by firmware commands (DEVX), in memory of its own
//! choosing, so that a GPU's kernels can post to them. The CPU can too, which makes it a backend.

mod adapter;
mod bank;
mod buffer;
mod endpoint;
mod export;
mod formats;
mod library;
mod mailbox;
mod pair;
mod request;
mod sender;
mod target;
mod uar;

halyard_hal::export_backend!(endpoint::Mlx5);
halyard_hal::export_queues!(export::Export);
