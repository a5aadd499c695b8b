use std::{
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use tempfile::NamedTempFile;

use crate::{RedisServer, free_port};

/// twemproxy in front of two servers. It routes a script by its first key, and checks no other.
pub struct Twemproxy {
    pub url: String,
    pub shards: [RedisServer; 2],
    child: Child,
    _configuration: NamedTempFile,
}

impl Twemproxy {
    pub fn start() -> Self {
        let (shards, port) = (<[RedisServer; 2]>::default(), free_port());
        let servers = shards.each_ref().map(|it| format!("   - 127.0.0.1:{}:1\n", it.port));
        let configuration = NamedTempFile::new().unwrap();
        let pool = format!("pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  hash: md5\n");
        std::fs::write(&configuration, format!("{pool}  servers:\n{}", servers.concat())).unwrap();
        let child = Command::new("nutcracker")
            .args(["--stats-addr", "127.0.0.1", "--stats-port", &free_port().to_string()])
            .arg("--conf-file")
            .arg(configuration.path())
            .stderr(Stdio::null())
            .spawn()
            .expect("these tests need `nutcracker` on PATH; `tests/run` installs it");
        let url = format!("redis://127.0.0.1:{port}");
        let proxy = Self { url, shards, child, _configuration: configuration };
        let deadline = Instant::now() + Duration::from_secs(10);
        while std::net::TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert!(Instant::now() < deadline, "nutcracker did not start");
            std::thread::sleep(Duration::from_millis(5));
        }
        proxy
    }
}

impl Drop for Twemproxy {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
