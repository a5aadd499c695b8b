use std::{
    io::{BufRead, BufReader, Read, Seek, Write},
    net::TcpStream,
    process::{Child, ChildStdout, Command, Stdio},
    time::Duration,
};

use ureq::{Agent, http};

/// A server process on a free loopback port. It is killed when this is dropped.
pub struct Server {
    child: Child,
    pub origin: String,
    agent: Agent,
    stderr: std::fs::File,
    // Closing it would make the server's next `println!` panic.
    _stdout: BufReader<ChildStdout>,
}

pub type HttpReply = http::Response<String>;

impl Server {
    /// Builds and starts one of the examples.
    pub fn example(name: &str, env: &[(&str, &str)]) -> Self {
        let features = [
            cfg!(feature = "admin").then_some("admin"),
            cfg!(feature = "json").then_some("json"),
            cfg!(feature = "metrics").then_some("metrics"),
            cfg!(feature = "postgres").then_some("postgres"),
            cfg!(feature = "redis").then_some("redis"),
            cfg!(feature = "redis-tls").then_some("redis-tls"),
            cfg!(feature = "serde").then_some("serde"),
            cfg!(feature = "sqlite").then_some("sqlite"),
            cfg!(feature = "time-zones").then_some("time-zones"),
            cfg!(feature = "utoipa").then_some("utoipa"),
        ];
        let features = features.into_iter().flatten().collect::<Vec<_>>().join(",");
        let mut cargo = Command::new(env!("CARGO"));
        // Build scripts watch these, and would make cargo rebuild what the tests just built.
        for (name, _) in std::env::vars() {
            if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
                cargo.env_remove(name);
            }
        }
        cargo.args(["build", "--message-format=json", "--example", name, "--features", &features]);
        let build = cargo.output().unwrap();
        assert!(build.status.success(), "{}", String::from_utf8_lossy(&build.stderr));
        let executable = build.stdout.lines().find_map(|line| {
            let message: serde_json::Value = serde_json::from_str(&line.ok()?).ok()?;
            message["executable"].as_str().map(String::from)
        });
        Self::start(&executable.unwrap(), env)
    }

    /// Starts a program that reads `PORT`, and prints an `http://` address once it is listening.
    pub fn start(program: &str, env: &[(&str, &str)]) -> Self {
        Self::spawn(Command::new(program).envs(env.iter().copied()))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let stderr = tempfile::tempfile().unwrap();
        command.env("PORT", "0");
        let child = command.stdout(Stdio::piped()).stderr(stderr.try_clone().unwrap()).spawn();
        let mut child = child.unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap());
        let address = (&mut stdout).lines().find_map(|line| {
            Some(line.ok()?.split_once("http://")?.1.split('/').next()?.to_owned())
        });
        let config = Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(Duration::from_secs(10))).build().into();
        let origin = format!("http://{}", address.as_deref().unwrap_or_default());
        let server = Self { child, origin, agent, stderr, _stdout: stdout };
        assert!(address.is_some(), "{command:?} did not start: {}", server.stderr());
        server
    }

    pub fn get(&self, path: &str, headers: &[(&str, &str)]) -> HttpReply {
        self.send("GET", path, headers, "")
    }

    pub fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> HttpReply {
        let mut request =
            http::Request::builder().method(method).uri(format!("{}{path}", self.origin));
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let response = self.agent.run(request.body(body).unwrap());
        let response = response.unwrap_or_else(|error| panic!("{method} {path}: {error}"));
        response.map(|mut body| body.read_to_string().unwrap())
    }

    /// The status, and the connection with the body still coming.
    pub fn open(&self, path: &str, headers: &[(&str, &str)]) -> (u16, TcpStream) {
        let mut stream = TcpStream::connect(&self.origin["http://".len()..]).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        let headers: Vec<_> =
            headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        write!(stream, "GET {path} HTTP/1.1\r\nhost: test\r\n{}\r\n", headers.concat()).unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_eq!((&stream).take(1).read_to_string(&mut head).unwrap(), 1);
        }
        (head[9..12].parse().unwrap(), stream)
    }

    pub fn stderr(&self) -> String {
        let (mut file, mut text) = (&self.stderr, String::new());
        file.rewind().unwrap();
        file.read_to_string(&mut text).unwrap();
        text
    }

    pub fn signal(&self, name: &str) {
        signal(name, [self.child.id()]);
    }

    /// Waits for a server that was asked to stop.
    pub fn exits_cleanly(&mut self) -> bool {
        self.child.wait().unwrap().success()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// For processes that the test has started. One that has ended meanwhile is passed over.
pub fn signal(name: &str, ids: impl IntoIterator<Item = u32>) {
    let ids: String = ids.into_iter().map(|id| format!(" {id}")).collect();
    let mut kill = Command::new("sh");
    kill.args(["-c", &format!("kill -{name}{ids}")]).stderr(Stdio::null()).status().unwrap();
}

/// A port below the range that the system hands out, so that no other socket takes it while its
/// server is down.
pub fn free_port() -> u16 {
    static NEXT: std::sync::Mutex<u32> = std::sync::Mutex::new(0);
    let mut next = NEXT.lock().unwrap();
    let mut candidates = std::iter::repeat_with(|| {
        *next += 1;
        (12_000 + (std::process::id().wrapping_mul(499).wrapping_add(*next)) % 20_000) as u16
    });
    candidates.find(|&port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}
