//! The `mlx5` suite: the plugin and the kernels' route, on the model of a ConnectX in `model/`.
//! The kit's `run` has the tests that need a GPU.

mod backend;
mod command;
mod foreign;
mod fork;
#[allow(dead_code, reason = "the plugin uses the rest")]
#[path = "../../backends/mlx5/src/formats/mod.rs"]
mod formats;
mod kernels;
mod layouts;
mod loaded;
#[path = "../device/program.rs"]
mod program;
mod recovery;
