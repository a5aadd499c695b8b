use std::{
    net::TcpStream,
    path::Path,
    process::{Child, Command},
    time::Duration,
};

/// It is killed when this is dropped.
pub struct Nginx(Child);

impl Nginx {
    /// Serves the `server` blocks, and returns once it listens on that port.
    pub fn start(folder: &Path, sites: &str, port: u16) -> Self {
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|it| format!("{it}_temp_path {it};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} {sites} }}"
        );
        std::fs::write(folder.join("nginx.conf"), config).unwrap();
        let nginx = Command::new("nginx")
            .arg("-p")
            .arg(folder)
            .args(["-c", "nginx.conf", "-e", "stderr"])
            .spawn();
        let nginx = Self(nginx.expect("this test needs `nginx` on PATH; `tests/run` installs it"));
        let listens = |_| {
            std::thread::sleep(Duration::from_millis(10));
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        };
        assert!((0..900).any(listens), "nginx does not listen");
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
