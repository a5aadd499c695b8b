//! An operator's jobs, in Chromium, against the example.

use actix_trypema_suite::{Nginx, Server, free_port};

use crate::browser::{Browser, ENTER, TAB};

fn start() -> (Server, Browser) {
    let (server, browser) =
        (Server::example("admin", &[("ADMIN_TOKEN", "secret")]), Browser::start());
    browser.open(&format!("{}/sign-in/secret", server.origin));
    (server, browser)
}

fn submit(browser: &Browser, action: &str, fields: &[(&str, &str)]) {
    for (name, text) in fields {
        browser.fill(&format!("#{action}-{name}"), text);
    }
    browser.follow(&format!("[data-action={action}] button"));
}

#[test]
fn a_client_is_found_blocked_reset_and_overridden() {
    let (server, browser) = start();
    let search = || server.get("/search", &[("authorization", "Bearer sk-secret-99")]);
    assert_eq!(browser.text("#backends li"), "default Healthy");
    assert!(browser.text("#clients tbody tr").starts_with("203.0.113.7 login"));
    assert!(browser.text("#clients").contains("acme exports"));
    browser.follow("#clients tbody a");
    assert!(browser.text("#usage").contains("It is blocked for another"));

    browser.follow("header a");
    assert_eq!([search().status(), search().status()], [200, 200]);
    submit(&browser, "look-up", &[("namespace", "search"), ("key", "sk-secret-99")]);
    assert!(browser.text("#usage").contains("Last 1m 2 of 30"), "{}", browser.text("#usage"));
    assert_eq!(browser.eval("document.querySelector('meter').value"), 2);
    let everything = browser.eval("location.href + document.documentElement.outerHTML");
    assert!(!everything.as_str().unwrap().contains("sk-secret"));

    submit(&browser, "block", &[("length", "2 Hours")]);
    assert!(browser.text("[role=status]").starts_with("The client is blocked for another"));
    browser.navigate(|| drop(browser.eval("location.reload()")));
    assert_eq!(browser.eval("document.querySelectorAll('[role=status]').length"), 0);
    assert_eq!(search().status(), 429);
    submit(&browser, "reset", &[]);
    assert!(browser.text("#usage").contains("0 of 30"));
    submit(&browser, "override", &[("window", "1m"), ("limit", "50")]);
    assert!(browser.text("#usage").contains("Own limit 0 of 50"));
    assert_eq!(search().headers()["x-ratelimit-limit"], "50");
    submit(&browser, "clear", &[]);
    assert_eq!(search().headers()["x-ratelimit-limit"], "30");

    let log = server.stderr();
    assert_eq!(log.matches("an operator changed the rate limits").count(), 4, "{log}");
    assert!(log.contains(r#"operator="127.0.0.1""#) && !log.contains("sk-secret"), "{log}");
}

#[test]
fn a_limit_is_published_and_a_range_banned_after_a_typo() {
    let (server, browser) = start();
    // Here the browser sends no `sec-fetch-site`.
    for path in ["sign-in/secret", "limits/"] {
        browser.open(&format!("{}/{path}", server.origin.replace("127.0.0.1", "plain.test")));
    }
    let login = || server.send("POST", "/login", &[], "");
    browser.follow("#limits a[href$=login]");
    submit(&browser, "publish", &[("limit", "9/fortnight")]);
    assert!(browser.text("#publish-limit + .mistake").contains("the window is not known"));
    assert_eq!(browser.eval("document.activeElement.value"), "9/fortnight");
    submit(&browser, "publish", &[("limit", "9 per hour")]);
    assert!(browser.text("#question").contains("The limit of 5/1m would go."));
    browser.follow("#question button");
    assert!(browser.text("#limits").contains("login 9/1h Published"));
    assert_eq!(login().headers()["x-ratelimit-limit"], "9");
    browser.follow("#limits a[href$=login]");
    submit(&browser, "withdraw", &[]);
    assert_eq!(browser.text("[role=status]"), "The namespace login has its own limit, 5/1m.");
    assert!(browser.text("#limits").contains("login 5/1m Written in examples/admin.rs"));

    submit(&browser, "ban", &[("range", "127.0.0.0/33"), ("length", "2h")]);
    assert!(browser.text("#ban-range + .mistake").contains("is not an address or a range"));
    assert_eq!(browser.eval("document.querySelector('#ban-length').value"), "2h");
    submit(&browser, "ban", &[("range", "127.0.0.0/8")]);
    assert!(browser.text("[role=status]").starts_with("127.0.0.0/8 is banned for"));
    assert_eq!(login().status(), 403);
    // The operator has banned their own address, and still has the page.
    browser.follow("[aria-label='Unban 127.0.0.0/8']");
    assert_eq!(login().status(), 200);
}

#[test]
fn it_works_by_keyboard_on_a_phone_and_in_the_dark() {
    let (server, browser) = start();
    let background = || browser.eval("getComputedStyle(document.body).backgroundColor");
    browser.emulate(1100, "light");
    assert_eq!(background(), "rgb(244, 245, 247)");
    browser.emulate(320, "dark");
    assert_eq!(background(), "rgb(17, 20, 25)");

    let tabs = (0..40).position(|_| {
        browser.press(TAB);
        browser.eval("document.activeElement.id") == "ban-range"
    });
    assert!(tabs.is_some());
    browser.navigate(|| browser.press(&format!("2001:db8:aaaa:bbbb:cccc:dddd:eeee:1{ENTER}")));
    assert!(browser.text("#bans").contains("2001:db8:aaaa:bbbb:cccc:dddd:eeee:1"));

    let team = "<img src=x onerror=alert(1)>\"'".repeat(3);
    for _ in 0..25 {
        server.send("POST", "/export", &[("x-team", &team)], "");
    }
    browser.follow("header a");
    assert!(browser.text("#clients").contains(&team));
    assert!(browser.text("#clients td.count").ends_with(" refusals"));
    for next in ["#clients a[href*=search]", "header a", "#limits a[href$=uploads]", "header a"] {
        assert_eq!(browser.eval("document.documentElement.scrollWidth"), 320);
        assert_eq!(browser.eval("document.querySelectorAll('img, script').length"), 0);
        assert_eq!(browser.eval("performance.getEntriesByType('resource').length"), 0);
        let unlabelled = "[...document.querySelectorAll('input:not([type=hidden]), select')].filter(it => !it.labels.length)";
        assert_eq!(browser.eval(&format!("{unlabelled}.length")), 0);
        browser.follow(next);
    }
}

#[test]
fn it_works_behind_nginx_under_another_path_and_lets_no_visitor_in_by_its_peer() {
    let (server, browser, port) =
        (Server::example("admin", &[("ADMIN_TOKEN", "secret")]), Browser::start(), free_port());
    let folder = tempfile::tempdir().unwrap();
    let site = format!(
        "server {{ listen 127.0.0.1:{port}; location /ops/ {{ proxy_pass {}/; }} }}",
        server.origin
    );
    let _nginx = Nginx::start(folder.path(), &site, port);
    browser.open(&format!("http://127.0.0.1:{port}/ops/limits"));
    assert_eq!(browser.text("body"), "Forbidden");

    browser.open(&format!("http://127.0.0.1:{port}/ops/sign-in/secret"));
    assert!(browser.text("#shadow").contains("198.51.100.40 uploads"));
    browser.follow("#clients tbody a");
    submit(&browser, "unblock", &[]);
    assert!(browser.text("[role=status]").starts_with("The client is not blocked."));
    browser.follow("header a");
    assert_eq!(
        browser.eval("location.pathname + document.querySelectorAll('[role=status]').length"),
        "/ops/limits0"
    );
}

#[test]
fn another_site_cannot_post_a_change() {
    let (server, browser) = start();
    let form = format!(
        "<form method=post action={}/limits><input name=action value=ban><input name=range value=127.0.0.1>\
         <input name=length value=1h><button>Win</button></form>",
        server.origin
    );
    for form in [form.clone(), form.replace("127.0.0.1:", "plain.test:")] {
        browser.open(&format!("data:text/html,{form}"));
        browser.follow("button");
        // The browser keeps the operator's cookie from another site's form.
        assert_eq!(browser.text("body"), "Forbidden");
    }
    assert_eq!(server.send("POST", "/login", &[], "").status(), 200);
}
