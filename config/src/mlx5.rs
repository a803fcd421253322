//! The choices among the settings of the `mlx5` backend.

/// The kind of queue pair that kernels post to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// By the size of the job.
    Auto,
    /// Reliable connections, each to one rank.
    Rc,
    /// Dynamic connections, each to any rank.
    Dc,
}

impl Transport {
    pub(crate) const NAMES: &[(&str, Self)] =
        &[("auto", Self::Auto), ("rc", Self::Rc), ("dc", Self::Dc)];
}

/// The GPU or the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Side {
    /// The GPU if that works.
    Auto,
    /// Only the GPU.
    Gpu,
    /// Only the host.
    Host,
}

impl Side {
    pub(crate) const NAMES: &[(&str, Self)] =
        &[("auto", Self::Auto), ("gpu", Self::Gpu), ("host", Self::Host)];
}

/// The threads that always post to the same queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mapping {
    /// Those of a block.
    Block,
    /// Those on a streaming multiprocessor.
    Sm,
    /// Those of a warp.
    Warp,
}

impl Mapping {
    pub(crate) const NAMES: &[(&str, Self)] =
        &[("block", Self::Block), ("sm", Self::Sm), ("warp", Self::Warp)];
}
