//! The `mpi` suite: unmodified MPIs over the installed tree.

mod exec;
