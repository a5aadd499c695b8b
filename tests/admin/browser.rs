//! Headless Chromium, driven through WebDriver.

use std::{
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use actix_trypema_suite::free_port;
use serde_json::{Value, json};
use ureq::Agent;

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

pub struct Browser {
    driver: Child,
    agent: Agent,
    /// The session's address.
    url: String,
}

impl Browser {
    pub fn start() -> Self {
        let port = free_port();
        let driver = Command::new("chromedriver")
            .arg(format!("--port={port}"))
            .stdout(Stdio::null())
            .spawn()
            .expect(
                "these tests need `chromedriver` and `chromium` on PATH; `tests/run` installs them",
            );
        let agent = Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let mut browser = Self { driver, agent, url: format!("http://127.0.0.1:{port}/session") };
        wait("chromedriver listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());

        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --no-proxy-server \
                     --disable-background-networking --disable-component-update --disable-dev-shm-usage";
        let mut flags: Vec<_> = flags.split_whitespace().collect();
        // No name but loopback's leads anywhere. `plain.test` is loopback too, but not a secure origin.
        flags.push(
            "--host-resolver-rules=MAP plain.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        );
        if Command::new("id").arg("-u").output().unwrap().stdout == b"0\n" {
            flags.push("--no-sandbox");
        }
        let options = json!({ "goog:chromeOptions": { "args": flags } });
        let session = browser.call("", &json!({ "capabilities": { "alwaysMatch": options } }));
        browser.url = format!("{}/{}", browser.url, session["sessionId"].as_str().unwrap());
        browser
    }

    pub fn open(&self, url: &str) {
        self.call("/url", &json!({ "url": url }));
    }

    /// The value of a JavaScript expression.
    pub fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", &json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// The visible text of the first element that matches, with single spaces.
    pub fn text(&self, selector: &str) -> String {
        let text = self.eval(&format!("document.querySelector({selector:?})?.innerText"));
        let text =
            text.as_str().unwrap_or_else(|| panic!("no {selector} in {}", self.text("body")));
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// Types in a field in place of its text, or picks an option by its name.
    pub fn fill(&self, selector: &str, text: &str) {
        let element = self.element(selector);
        if self.eval(&format!("document.querySelector({selector:?}).tagName")) == "INPUT" {
            self.call(&format!("{element}/clear"), &json!({}));
        }
        self.call(&format!("{element}/value"), &json!({ "text": text }));
    }

    /// Clicks a link or a button, and waits for the page that it leads to.
    pub fn follow(&self, selector: &str) {
        self.navigate(|| drop(self.call(&format!("{}/click", self.element(selector)), &json!({}))));
    }

    pub fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|it| json!({ "type": it, "value": key })));
        let keyboard =
            json!({ "type": "key", "id": "keyboard", "actions": strokes.collect::<Vec<_>>() });
        self.call("/actions", &json!({ "actions": [keyboard] }));
    }

    pub fn navigate(&self, action: impl FnOnce()) {
        self.eval("window.isOld = true");
        action();
        let is_new = json!({ "script": "return !window.isOld && document.readyState == 'complete'", "args": [] });
        wait("the next page loads", || self.try_call("/execute/sync", &is_new) == Ok(true.into()));
    }

    pub fn emulate(&self, width: u32, colour_scheme: &str) {
        let send = |command, params| {
            self.call("/goog/cdp/execute", &json!({ "cmd": command, "params": params }))
        };
        let screen =
            json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600 });
        send("Emulation.setDeviceMetricsOverride", screen);
        send(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": colour_scheme }] }),
        );
    }

    fn element(&self, selector: &str) -> String {
        let found = self.call("/element", &json!({ "using": "css selector", "value": selector }));
        format!(
            "/element/{}",
            found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }

    fn call(&self, path: &str, body: &Value) -> Value {
        self.try_call(path, body)
            .unwrap_or_else(|error| panic!("{path} {body}: {}", error["message"]))
    }

    fn try_call(&self, path: &str, body: &Value) -> Result<Value, Value> {
        let mut response =
            self.agent.post(format!("{}{path}", self.url)).send(body.to_string()).unwrap();
        let mut reply: Value =
            serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap();
        if response.status() == 200 {
            Ok(reply["value"].take())
        } else {
            Err(reply["value"].take())
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.agent.delete(&self.url).call();
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}

fn wait(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "not within 30 s: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
