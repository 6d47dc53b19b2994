"""The web console: one set of pages, which both Flower and Django's admin serve.

Each of those two hosts turns its own request into a `request.Request`, calls `pages.respond`, and
puts the HTML that comes back inside its own header and navigation. A host knows about logins and
addresses, and nothing about schedules, so the two consoles cannot drift apart.

request     what a host tells the console, and the token that makes a form act once
operations  every change that the console can make, with its permission and its words
forms       an entry as the fields of a form, and back
pages       what each page reads, for its template in templates/
display     the marks, labels and phrases that the templates use
"""
