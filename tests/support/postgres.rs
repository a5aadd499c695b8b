use std::{
    fs,
    os::unix::{
        fs::{MetadataExt, PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{LazyLock, Mutex},
    time::{Duration, Instant},
};

use tempfile::TempDir;

/// Neither Postgres nor PgBouncer runs as root.
const NOBODY: u32 = 65_534;

/// A Postgres of the test's own, on a free loopback port. It is killed when this is dropped. Its superuser
/// is `admin`, with the password `hunter2`.
pub struct PostgresServer {
    pub port: u16,
    folder: TempDir,
    options: Vec<String>,
    child: Mutex<Option<Child>>,
}

/// A PgBouncer in transaction mode, with two connections to the server.
pub struct PgBouncer {
    pub url: String,
    child: Child,
}

fn program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let debians = versions.map(|version| version.path().join("bin").join(name));
    debians.filter(|path| path.exists()).max().unwrap_or(name.into())
}

fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|own| own.uid() == 0)
}

fn wait_until(what: &str, is_ready: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_ready() {
        assert!(Instant::now() < deadline, "{what} did not start");
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Default for PostgresServer {
    /// It survives its own crash, though not the machine's.
    fn default() -> Self {
        Self::with(&["fsync=off"], &[])
    }
}

impl PostgresServer {
    /// `files` are put in its data folder first.
    pub fn with(options: &[&str], files: &[(&str, &str)]) -> Self {
        let (port, folder) = (crate::free_port(), TempDir::new().unwrap());
        let options = options.iter().map(|option| format!("--{option}")).collect();
        let server = Self { port, folder, options, child: Mutex::default() };
        give(server.folder.path());
        server.write("password", "hunter2");
        let mut initdb = server.command(program("initdb"));
        initdb.args(
            "-D data -U admin --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
                .split(' '),
        );
        let output = initdb.output().expect("these tests need Postgres; `tests/run` installs it");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        for (name, text) in files {
            server.write(&format!("data/{name}"), text);
        }
        server.start();
        server
    }

    /// One for the whole process, which ends with it.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<(PostgresServer, Child)> = LazyLock::new(|| {
            let server = PostgresServer::with(&["fsync=off", "max_connections=300"], &[]);
            let mut janitor = Command::new("sh");
            janitor.args(["-c", "read -r _; kill -QUIT $0; sleep 1; rm -rf \"$1\""]);
            janitor.arg(server.id().to_string()).arg(server.folder.path());
            let janitor =
                janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
            (server, janitor.unwrap())
        });
        &SHARED.0
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://admin:hunter2@127.0.0.1:{}/{database}", self.port)
    }

    /// Makes a database, and returns its name.
    pub fn new_database(&self) -> String {
        static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
        let name = format!("test{}", NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        self.run("postgres", &format!("CREATE DATABASE {name} STRATEGY file_copy"));
        name
    }

    /// Returns what it selects, with `|` between columns.
    pub fn run(&self, database: &str, sql: &str) -> String {
        let mut psql = self.command(program("psql"));
        let output = psql.args([
            "-XAtq",
            "-h",
            &self.socket(),
            "-U",
            "admin",
            "-p",
            &self.port.to_string(),
            "-c",
            sql,
            database,
        ]);
        let output = output.env("PGPASSWORD", "hunter2").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// The folder of its Unix socket.
    pub fn socket(&self) -> String {
        self.folder.path().display().to_string()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// Starts it with the data that it has, and waits until it takes queries.
    pub fn start(&self) {
        let mut postgres = self.command(program("postgres"));
        postgres.args([
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-k",
            &self.socket(),
            "-p",
            &self.port.to_string(),
        ]);
        let log = fs::File::create(self.folder.path().join("log")).unwrap();
        *self.child.lock().unwrap() =
            Some(postgres.args(&self.options).stdout(Stdio::null()).stderr(log).spawn().unwrap());
        wait_until("postgres", || self.log().contains("ready to accept connections"));
    }

    /// Ends it at once, so that it has to recover as from a crash.
    pub fn kill(&self) {
        if self.child.lock().unwrap().is_some() {
            self.resume();
            crate::signal("QUIT", [self.id()]);
            self.child.lock().unwrap().take().unwrap().wait().unwrap();
        }
    }

    pub fn pause(&self) {
        crate::signal("STOP", [self.id()]);
        crate::signal("STOP", self.children());
    }

    pub fn resume(&self) {
        crate::signal("CONT", self.children().into_iter().chain([self.id()]));
    }

    pub fn pgbouncer(&self, database: &str) -> PgBouncer {
        let port = crate::free_port();
        self.write("users", "\"admin\" \"hunter2\"");
        let settings = format!(
            "[databases]\n{database} = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n\
             pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n",
            self.port
        );
        self.write("pgbouncer.ini", &settings);
        let child =
            self.command("pgbouncer".into()).arg("pgbouncer.ini").stderr(Stdio::null()).spawn();
        let child = child.expect("these tests need `pgbouncer` on PATH; `tests/run` installs it");
        let bouncer = PgBouncer {
            url: format!("postgres://admin:hunter2@127.0.0.1:{port}/{database}"),
            child,
        };
        wait_until("pgbouncer", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        bouncer
    }

    fn id(&self) -> u32 {
        self.child.lock().unwrap().as_ref().unwrap().id()
    }

    fn children(&self) -> Vec<u32> {
        let ids = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.id())).unwrap();
        ids.split_whitespace().map(|id| id.parse().unwrap()).collect()
    }

    fn command(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder);
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        give(&path);
    }
}

fn give(path: &Path) {
    if is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
