"""Writing, copying and removing files, in folders and at URLs.

There is one rule: a job deletes or overwrites only what it can prove that it wrote. The proof is a
manifest that lists the file, or a name that only this program gives. No other package deletes
anything itself, and only scratch folders are ever removed with all that they hold.
"""
