"""The store on SQLite, PostgreSQL, MySQL and MariaDB.

store.py turns the store's operations into statements, with writers.py and procedure.py for changes.
A statement runs in a session (session.py) that a database provides: on connections of our own
(database.py) or on the app's (borrowed.py). Those connections are made by SQLAlchemy or by Django
(on_sqlalchemy.py, on_django.py), and nothing else needs either library. dialects.py has what
differs between the servers, including how the tables are created.
"""
