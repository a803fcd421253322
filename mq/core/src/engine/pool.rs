//! Reuses the buffers in which messages wait, so that steady traffic allocates nothing.

/// The most that idle buffers may hold.
const MAX_IDLE_BYTES: usize = 16 << 20;

/// Empty buffers, by the logarithm of their capacity.
#[derive(Default)]
pub struct Pool {
    idle: [Vec<Vec<u8>>; 32],
    idle_bytes: usize,
}

impl Pool {
    /// An empty buffer with room for `length` bytes.
    pub fn take(&mut self, length: usize) -> Vec<u8> {
        let capacity = length.next_power_of_two();
        let Some(buffer) = self.idle[capacity.ilog2() as usize].pop() else {
            return Vec::with_capacity(capacity);
        };
        self.idle_bytes -= buffer.capacity();
        buffer
    }

    pub fn give(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() > 0 && self.idle_bytes + buffer.capacity() <= MAX_IDLE_BYTES {
            buffer.clear();
            self.idle_bytes += buffer.capacity();
            self.idle[buffer.capacity().ilog2() as usize].push(buffer);
        }
    }
}
