- call: get_repo
  with: &repo {owner: o, repo: r}
  exchanges:
    - request: GET /repos/o/r
      reply: {id: 1, full_name: o/r, description: null, private: true, default_branch: main, stargazers_count: 3, open_issues_count: 2, html_url: u}
  gives: {full_name: o/r, description: null, private: true, default_branch: main, stars: 3, open_issues: 2, url: u}
- call: list_issues
  with: {<<: *repo, state: all, labels: [bug, ui]}
  exchanges:
    - request: GET /repos/o/r/issues
      query: {state: all, labels: "bug,ui", per_page: "100"}
      headers: {link: '<http://HOST/repos/o/r/issues?page=2>; rel="next", <http://HOST/repos/o/r/issues?page=2>; rel="last"'}
      reply: [{number: 2, pull_request: {url: u}}]
    - request: GET /repos/o/r/issues
      query: {page: "2"}
      reply: [&issue {id: 9, number: 1, title: t, state: open, user: {login: l}, labels: [{name: bug}], comments: 0, body: b, html_url: u}]
  gives: {issues: [{number: 1, title: t, state: open, author: l, labels: [bug], comments: 0, body: b, url: u}], truncated: false}
- call: create_issue
  with: {<<: *repo, title: t, labels: [bug], assignees: [l]}
  exchanges: [{request: POST /repos/o/r/issues, sent: {title: t, labels: [bug], assignees: [l]}, status: 201, reply: *issue}]
  gives: &brief {number: 1, title: t, state: open, url: u}
- call: update_issue
  with: {<<: *repo, number: 1, state: open, labels: []}
  exchanges: [{request: PATCH /repos/o/r/issues/1, sent: {state: open, labels: []}, reply: *issue}]
  gives: *brief
- call: add_comment
  with: {<<: *repo, number: 1, body: b}
  exchanges: [{request: POST /repos/o/r/issues/1/comments, sent: {body: b}, status: 201, reply: {id: 5, html_url: u, body: b}}]
  gives: {id: 5, url: u}
- call: create_pull_request
  with: {<<: *repo, title: t, head: h, base: main, draft: false}
  exchanges: [{request: POST /repos/o/r/pulls, sent: {title: t, head: h, base: main, draft: false}, status: 201, reply: *issue}]
  gives: *brief
- call: merge_pull_request
  with: {<<: *repo, number: 1, method: squash}
  exchanges: [{request: PUT /repos/o/r/pulls/1/merge, sent: {merge_method: squash}, reply: {sha: s, merged: true, message: m}}]
  gives: {merged: true, sha: s}
- call: get_file
  with: {<<: *repo, path: docs/a b.md, ref: main}
  exchanges:
    - request: GET /repos/o/r/contents/docs/a%20b.md
      query: {ref: main}
      reply: {type: file, path: docs/a b.md, sha: s, size: 6, encoding: base64, content: "aMOp\nbGxv\n"}
  gives: {path: docs/a b.md, sha: s, size: 6, text: héllo}
- call: get_file
  with: {<<: *repo, path: docs}
  exchanges: [{request: GET /repos/o/r/contents/docs, reply: [{path: docs/a, type: file, sha: s}]}]
  gives: {entries: [{path: docs/a, type: file}]}
- call: put_file
  with: {<<: *repo, path: docs/a, text: héllo, message: m, sha: s}
  exchanges:
    - request: PUT /repos/o/r/contents/docs/a
      sent: {message: m, content: aMOpbGxv, sha: s}
      reply: {content: {sha: t, html_url: u}, commit: {sha: c}}
  gives: {sha: t, commit: c, url: u}
- call: search_issues
  with: {query: "repo:o/r is:issue", limit: 1}
  exchanges: [{request: GET /search/issues, query: {q: "repo:o/r is:issue", per_page: "100"}, reply: {total_count: 2, items: [*issue, *issue]}}]
  gives: {total: 2, issues: [*brief], truncated: true}
- call: run_workflow
  with: {<<: *repo, workflow: ci.yml, ref: main, inputs: {a: b}}
  exchanges: [{request: POST /repos/o/r/actions/workflows/ci.yml/dispatches, sent: {ref: main, inputs: {a: b}}, status: 204}]
  gives: {started: true}

- call: get_file
  with: {<<: *repo, path: ../../other}
  exchanges: []
  fails: [E3401, ""]
- call: create_issue
  with: {<<: *repo, title: t}
  exchanges:
    - {request: POST /repos/o/r/issues, sent: {title: t}, status: 403, headers: {retry-after: "0"}, reply: {message: a secondary rate limit}}
    - {request: POST /repos/o/r/issues, sent: {title: t}, status: 422, reply: {message: Validation Failed, errors: [{code: missing_field}]}}
  fails: [E3308, 'Validation Failed [{"code":"missing_field"}]']
- call: get_repo
  with: *repo
  exchanges: [{request: GET /repos/o/r, status: 403, headers: {x-ratelimit-remaining: "40"}, reply: {message: Resource not accessible}}]
  fails: [E3308, "403: Resource not accessible"]
- call: get_repo
  with: *repo
  exchanges: [{request: GET /repos/o/r, status: 403, headers: {x-ratelimit-remaining: "0", x-ratelimit-reset: "4000000000"}, reply: {message: m}}]
  fails: [E3302, limiting]
