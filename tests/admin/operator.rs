//! Uses the page as a browser would, without one.

use std::collections::BTreeMap;

use actix_trypema_suite::{Reply, TestApp, get};
use actix_web::http::Method;

pub struct Operator<'a> {
    app: &'a TestApp,
    query: String,
    pub page: Reply,
}

impl<'a> Operator<'a> {
    pub async fn open(app: &'a TestApp, query: &str) -> Self {
        Self { app, query: query.into(), page: app.get(&format!("/limits?{query}")).await }
    }

    pub async fn look_up(app: &'a TestApp, namespace: &str, key: &str) -> Self {
        let mut operator = Self::open(app, "").await;
        operator.submit("look-up", &[("namespace", namespace), ("key", key)]).await;
        operator
    }

    pub async fn reload(&mut self) {
        *self = Self::open(self.app, &self.query.clone()).await;
    }

    /// The actions of the page's forms.
    pub fn actions(&self) -> Vec<&str> {
        between(&self.page.body, "data-action=\"", "\"").collect()
    }

    /// What the page says, without its markup.
    pub fn text(&self) -> String {
        let body = self.page.body.split_once("<main>").unwrap().1;
        let words =
            body.split('<').flat_map(|part| part.rsplit('>').next().unwrap().split_whitespace());
        words.collect::<Vec<_>>().join(" ")
    }

    pub fn notice(&self) -> Option<&str> {
        between(&self.page.body, "role=\"status\">", "<").next()
    }

    /// The values of the first form with that action: its fields', or the first of its options.
    pub fn fields(&self, action: &str) -> BTreeMap<String, String> {
        let start = format!("data-action=\"{action}\"");
        let form = between(&self.page.body, &start, "</form>").next();
        let form = form.unwrap_or_else(|| panic!("no {action} in {}", self.text()));
        let field = |rest: &str| {
            Some((rest.split_once('"')?.0.into(), between(rest, "value=\"", "\"").next()?.into()))
        };
        form.split(" name=\"").skip(1).filter_map(field).collect()
    }

    pub async fn submit(&mut self, action: &str, typed: &[(&str, &str)]) {
        let mut fields = self.fields(action);
        fields.extend(typed.iter().map(|&(name, text)| (name.into(), text.into())));
        self.post(&fields).await;
    }

    /// Posts the fields, whether or not the page has such a form, and follows where that leads.
    pub async fn post(&mut self, fields: &impl serde::Serialize) {
        let request =
            get("/limits").method(Method::POST).insert_header(("sec-fetch-site", "same-origin"));
        self.page = self.app.send(request.set_form(fields)).await;
        if let Some(location) = self.page.header("location") {
            self.query = location[1..].into();
            let cookie = self.page.header("set-cookie").unwrap().split(';').next().unwrap();
            let request = get(&format!("/limits{location}"))
                .insert_header(("cookie", format!("a=b; {cookie}")));
            self.page = self.app.send(request).await;
            assert!(self.page.header("set-cookie").unwrap().contains("Max-Age=0"));
        }
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> impl Iterator<Item = &'a str> {
    text.split(start).skip(1).filter_map(move |rest| Some(rest.split_once(end)?.0))
}
