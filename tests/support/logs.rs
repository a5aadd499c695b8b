use std::{
    io::{self, Write},
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

#[derive(Clone, Default)]
struct Buffer(Arc<Mutex<Vec<u8>>>);

impl Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The warnings and errors of every thread. Log throttles belong to the process, so each capture
/// waits for the one before, and for the throttles to lapse.
pub struct Logs(MutexGuard<'static, Buffer>);

impl Logs {
    pub fn capture() -> Self {
        static BUFFER: LazyLock<Mutex<Buffer>> = LazyLock::new(|| {
            let buffer = Buffer::default();
            let writer = buffer.clone();
            let subscriber = tracing_subscriber::fmt().without_time();
            subscriber
                .with_max_level(tracing::Level::WARN)
                .with_writer(move || writer.clone())
                .init();
            Mutex::new(buffer)
        });
        let buffer = BUFFER.lock().unwrap_or_else(PoisonError::into_inner);
        std::thread::sleep(Duration::from_millis(1050));
        buffer.0.lock().unwrap().clear();
        Self(buffer)
    }

    pub fn lines(&self) -> Vec<String> {
        String::from_utf8_lossy(&self.0.0.lock().unwrap()).lines().map(String::from).collect()
    }
}
