//! An operator's jobs, in Chromium, against the example.

use actix_trypema_suite::Server;

use crate::browser::{Browser, ENTER, TAB};

fn start() -> (Server, Browser) {
    let (server, browser) = (Server::example("admin", &[]), Browser::start());
    browser.open(&format!("{}/limits", server.origin));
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
    assert!(browser.text("#usage").contains("Blocked for another"));

    browser.follow("header a");
    assert_eq!([search().status(), search().status()], [200, 200]);
    submit(&browser, "look-up", &[("namespace", "search"), ("key", "sk-secret-99")]);
    assert!(browser.text("#usage").contains("Last 1m 2 of 30"), "{}", browser.text("#usage"));
    assert_eq!(browser.eval("document.querySelector('meter').value"), 2);
    let everything = browser.eval("location.href + document.documentElement.outerHTML");
    assert!(!everything.as_str().unwrap().contains("sk-secret"));

    submit(&browser, "block", &[("length", "2 Hours")]);
    assert_eq!(browser.text("[role=status]"), "Blocked the client.");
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
    browser.open(&format!("{}/limits/", server.origin.replace("127.0.0.1", "plain.test")));
    let login = || server.send("POST", "/login", &[], "");
    submit(&browser, "publish", &[("namespace", "search"), ("limit", "9/fortnight")]);
    assert!(browser.text("#publish-limit + .mistake").contains("the window is not known"));
    assert_eq!(browser.eval("document.activeElement.value"), "9/fortnight");
    assert_eq!(browser.eval("document.querySelector('#publish-namespace').value"), "search");
    submit(&browser, "publish", &[("namespace", "login"), ("limit", "9 per minute")]);
    assert!(browser.text("#limits").contains("login 9/1m Published"));
    assert_eq!(login().headers()["x-ratelimit-limit"], "9");
    submit(&browser, "withdraw", &[]);
    assert_eq!(browser.text("[role=status]"), "Withdrew the published limit of login.");
    assert!(browser.text("#limits").contains("login 5/1m Written in examples/admin.rs"));

    submit(&browser, "ban", &[("range", "127.0.0.0/33"), ("length", "2h")]);
    assert!(browser.text("#ban-range + .mistake").contains("is not an address or a range"));
    assert_eq!(browser.eval("document.querySelector('#ban-length').value"), "2h");
    submit(&browser, "ban", &[("range", "127.0.0.0/8")]);
    assert_eq!(browser.text("[role=status]"), "Banned 127.0.0.0/8.");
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
    for next in ["#clients a[href*=search]", "header a"] {
        assert_eq!(browser.eval("document.documentElement.scrollWidth"), 320);
        assert_eq!(browser.eval("document.querySelectorAll('img, script').length"), 0);
        assert_eq!(browser.eval("performance.getEntriesByType('resource').length"), 0);
        let unlabelled = "[...document.querySelectorAll('input:not([type=hidden]), select')].filter(it => !it.labels.length)";
        assert_eq!(browser.eval(&format!("{unlabelled}.length")), 0);
        browser.follow(next);
    }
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
        assert_eq!(browser.text("body"), "A change must come from the page itself");
    }
    assert_eq!(server.send("POST", "/login", &[], "").status(), 200);
}
